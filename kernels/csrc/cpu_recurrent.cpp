// The operations on recurrent states. A sequence's tokens follow one another, so its work is cut by channel or by head.
#include <stdexcept>

#include "cpu.h"

namespace hotseat {
namespace {

// What the delta rule adds to the squared length of a query or key before dividing by the length.
constexpr float kLengthEps = 1e-6f;

// Past 20, softplus rounds to its input, and e^x would soon overflow.
float softplus(float x) { return x > 20.f ? x : std::log1p(std::exp(x)); }

}  // namespace

void Cpu::find_sequences(const States& states, const StateSlots& slots, Rows out) {
  const int32_t* starts = ints(slots.query_starts);
  check_indices(starts, slots.sequences + 1, slots.rows + 1, "query row");
  sequences_.clear();
  for (Size i = 0; i < slots.sequences; i++) {
    const Size first = starts[i], end = starts[i + 1];
    if (end < first) throw std::out_of_range("a sequence's rows end before they start");
    if (end == first) continue;
    check_indices(ints(slots.sources) + i, 1, states.slots, "state slot", -1);
    check_indices(ints(slots.targets) + first, end - first, states.slots, "state slot", -1);
    sequences_.push_back({first, end, ints(slots.sources)[i]});
  }
  // Garbage in the padding rows could be subnormal, which would slow down every later kernel.
  std::fill(out.data + starts[slots.sequences] * out.stride, out.data + slots.rows * out.stride, 0.f);
}

void Cpu::convolve(const States& states, const StateSlots& slots, Address x, Size stride, Address weight, Address bias,
                   Address out) {
  const Convolution op = {
      {floats(x), stride}, {floats(out), states.channels}, floats(weight), floats(bias), states, ints(slots.targets)};
  find_sequences(states, slots, op.out);
  reserve_scratch((states.width - 1) * kConvolutionChannels);
  const Size stripes = ceil_div(states.channels, kConvolutionChannels);
  pool_.run(sequences_.size() * stripes, [&](Size task, int thread) {
    routines_.convolve(op, sequences_[task / stripes], task % stripes * kConvolutionChannels, scratch(thread));
  });
}

void Cpu::recur(const States& states, const StateSlots& slots, const RecurrenceRule& rule, const Heads& queries,
                const Heads& keys, const Heads& values, Size key_heads, Address steps, Size step_stride, Address betas,
                Size beta_stride, Address out) {
  const Size heads = states.heads, size = states.key_size, width = heads * states.value_size;
  find_sequences(states, slots, {floats(out), width});
  const Size rows = ints(slots.query_starts)[slots.sequences];

  // Every tile of a head reads the same queries, keys and decays, so they are computed once, and laid out by head.
  float* scaled = grow_to(queries_and_keys_, key_heads * rows * 2 * size);
  StateUpdate* updates = grow_to(state_updates_, heads * rows);
  // RMSNorm gives a vector the length sqrt(size).
  const Norm norm = {nullptr, nullptr, size, kLengthEps / size, false};
  auto prepare = [&](float* x, float scale, float* to) {
    if (!betas) return void(std::copy_n(x, size, to));
    routines_.add_norm(norm, x, nullptr, to);
    routines_.combine(to, scale, nullptr, 0.f, to, size);
  };
  for_rows(rows, key_heads * size, [&](Size row) {
    for (Size head = 0; head < key_heads; head++) {
      float* to = scaled + (head * rows + row) * 2 * size;
      prepare(head_of(queries, row, head), 1.f / size, to);
      prepare(head_of(keys, row, head), 1.f / std::sqrt(float(size)), to + size);
    }
    for (Size head = 0; head < heads; head++) {
      float step = softplus(floats(steps)[row * step_stride + head] + floats(rule.step_bias)[head]);
      step = std::min(std::max(step, rule.min_step), rule.max_step);
      const float strength = betas ? sigmoid(floats(betas)[row * beta_stride + head]) : step;
      updates[head * rows + row] = {std::exp(step * floats(rule.rates)[head]), strength};
    }
  });

  const Recurrence op = {scaled, updates, values, {floats(out), width, states.value_size}, rows, heads / key_heads,
                         betas != 0, floats(rule.skip), states, ints(slots.targets)};
  reserve_scratch(size * kStateColumns);
  const Size tiles = ceil_div(states.value_size, kStateColumns);
  pool_.run(sequences_.size() * heads * tiles, [&](Size task, int thread) {
    const SequenceRows& sequence = sequences_[task / tiles / heads];
    routines_.recur(op, sequence, task / tiles % heads, task % tiles * kStateColumns, scratch(thread));
  });
}

}  // namespace hotseat

// The operations in which a row chooses its matrices. Rows are grouped by their choice, so each matrix is read once.
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "cpu.h"

namespace hotseat {
namespace {

// The most rows in one task of a low-rank update.
constexpr Size kUpdateRows = 4 * kTileRows;
// Rows go through their experts in waves of at most this many, which bounds the scratch space.
constexpr Size kWaveRows = 512;
// Columns that one task of adding up the experts' results has.
constexpr Size kStripe = 256;

// A row's best experts and their weights. Whatever the scores are, it picks different experts.
void pick(const float* scores, Size experts, Size chosen, bool rescale, int32_t* picks, float* shares) {
  for (Size expert = 0; expert < experts; expert++) {
    Size place = std::min(expert, chosen);
    for (; place > 0 && scores[expert] > scores[picks[place - 1]]; place--) {
      if (place < chosen) picks[place] = picks[place - 1];
    }
    if (place < chosen) picks[place] = int32_t(expert);
  }
  const float peak = scores[picks[0]];
  float total = 0.f;
  for (Size i = 0; i < (rescale ? chosen : experts); i++) total += std::exp(scores[rescale ? picks[i] : i] - peak);
  for (Size i = 0; i < chosen; i++) shares[i] = std::exp(scores[picks[i]] - peak) / total;
}

}  // namespace

void Buckets::fill(const int32_t* keys, Size count, Size limit) {
  // Counted two places on, each start is one place on after summing, and in place once its bucket is full.
  starts.assign(limit + 2, 0);
  for (Size i = 0; i < count; i++) {
    if (keys[i] >= 0) starts[keys[i] + 2]++;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  members.resize(starts.back());
  for (Size i = 0; i < count; i++) {
    if (keys[i] >= 0) members[starts[keys[i] + 1]++] = int32_t(i);
  }
}

void Cpu::add_low_rank(const Adapters& adapters, Address out, Size out_stride, Size out_width, Address x, Size x_stride,
                       Size x_width, Size rows, Address choices, Size count) {
  check_indices(ints(choices), rows, count, "adapter", -1);
  buckets_.fill(ints(choices), rows, count);
  updates_.clear();
  for (Size adapter = 0; adapter < std::min<Size>(count, adapters.updates->size()); adapter++) {
    for (const LowRank& update : (*adapters.updates)[adapter]) {
      if (update.down.in != x_width || update.start + update.up.out > out_width) {
        throw std::invalid_argument("a low-rank update does not fit its layer");
      }
      const Size end = buckets_.starts[adapter + 1];
      for (Size first = buckets_.starts[adapter]; first < end; first += kUpdateRows) {
        updates_.push_back({&update, &buckets_.members[first], std::min(kUpdateRows, end - first)});
      }
    }
  }
  pool_.run(updates_.size(), [&](Size task, int) {
    const Update& each = updates_[task];
    routines_.add_low_rank(*each.low_rank, {floats(x), x_stride}, {floats(out), out_stride}, each.rows, each.count);
  });
}

// Multiplies the buckets' members from `first` up to `end`, which are the rows of x, by their experts' matrices.
void Cpu::apply_experts(const Experts& experts, Size first, Size end, float* x, float* out) {
  products_.clear();
  for (size_t expert = 0; expert < experts.matrices->size(); expert++) {
    const Matrix& weight = (*experts.matrices)[expert];
    Size row = std::max<Size>(buckets_.starts[expert], first) - first;
    Size rows = std::min<Size>(buckets_.starts[expert + 1], end) - first - row;
    if (rows <= 0) continue;
    products_.push_back({{{x + row * weight.in, weight.in}, {out + row * weight.out, weight.out}, weight}, rows});
  }
  multiply();
}

void Cpu::mix_experts(const Experts& up, const Experts& down, Address x, Size x_stride, Address scores,
                      Size score_stride, Size rows, Activation kind, Size chosen, bool rescale, Address out) {
  const Size experts = up.matrices->size(), width = up.matrices->at(0).in, inner = down.matrices->at(0).in;
  const Size count = rows * chosen;
  int32_t* picks = room(picks_, count);
  float* shares = room(shares_, count);
  for_rows(rows, width, [&](Size row) {
    pick(floats(scores) + row * score_stride, experts, chosen, rescale, picks + row * chosen, shares + row * chosen);
    std::fill_n(floats(out) + row * width, width, 0.f);
  });
  buckets_.fill(picks, count, experts);

  const Size most = std::min(count, kWaveRows);
  float *gathered = room(gathered_, most * width), *gates = room(gates_, most * 2 * inner);
  float* hidden = room(hidden_, most * inner);
  for (Size first = 0, end; first < count; first = end) {
    // A wave ends with an expert, unless one fills it.
    end = std::upper_bound(buckets_.starts.begin(), buckets_.starts.end(), first + most)[-1];
    if (end <= first) end = first + most;
    const int32_t* members = &buckets_.members[first];
    for_rows(end - first, width, [&](Size i) {
      std::memcpy(gathered + i * width, floats(x) + members[i] / chosen * x_stride, width * sizeof(float));
    });
    apply_experts(up, first, end, gathered, gates);
    for_rows(end - first, inner, [&](Size i) {
      routines_.activate(kind, gates + 2 * i * inner, gates + (2 * i + 1) * inner, hidden + i * inner, inner);
    });
    apply_experts(down, first, end, hidden, gathered);
    // So a row's experts are added in the order of their numbers, in however many waves.
    for_rows(ceil_div(width, kStripe), (end - first) * kStripe, [&](Size stripe) {
      const Size column = stripe * kStripe, columns = std::min(kStripe, width - column);
      for (Size i = 0; i < end - first; i++) {
        float* to = floats(out) + members[i] / chosen * width + column;
        routines_.add_scaled(to, gathered + i * width + column, shares[members[i]], columns);
      }
    });
  }
}

}  // namespace hotseat

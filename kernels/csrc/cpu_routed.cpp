// LoRA and mixtures of experts, where each row is routed to its own matrices. Rows are grouped so each is read once.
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
// The number of columns in one task of summing the experts' outputs.
constexpr Size kStripe = 256;

// Finds a row's top-k experts and their routing weights. The experts are distinct even if the scores are NaN.
void route_row(const float* scores, Size experts, Size top_k, bool renormalize, int32_t* ids, float* weights) {
  for (Size expert = 0; expert < experts; expert++) {
    Size place = std::min(expert, top_k);
    for (; place > 0 && scores[expert] > scores[ids[place - 1]]; place--) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = int32_t(expert);
  }
  const float peak = scores[ids[0]];
  float total = 0.f;
  for (Size i = 0; i < (renormalize ? top_k : experts); i++) total += std::exp(scores[renormalize ? ids[i] : i] - peak);
  for (Size i = 0; i < top_k; i++) weights[i] = std::exp(scores[ids[i]] - peak) / total;
}

}  // namespace

void Buckets::fill(const int32_t* keys, Size count, Size limit) {
  // Key k is counted in starts[k + 2], so the prefix sum leaves its bucket's start in starts[k + 1]. Filling the bucket
  // moves that entry to the bucket's end, which is the start of bucket k + 1.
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
  matmuls_.clear();
  for (size_t expert = 0; expert < experts.matrices->size(); expert++) {
    const Matrix& weight = (*experts.matrices)[expert];
    Size row = std::max<Size>(buckets_.starts[expert], first) - first;
    Size rows = std::min<Size>(buckets_.starts[expert + 1], end) - first - row;
    if (rows <= 0) continue;
    matmuls_.push_back({{{x + row * weight.in, weight.in}, {out + row * weight.out, weight.out}, weight}, rows});
  }
  multiply();
}

void Cpu::mix_experts(const Experts& up, const Experts& down, Address x, Size x_stride, Address scores,
                      Size score_stride, Size rows, Activation kind, Size top_k, bool renormalize, Address out) {
  const Size experts = up.matrices->size(), width = up.matrices->at(0).in, inner = down.matrices->at(0).in;
  const Size count = rows * top_k;
  int32_t* ids = grow_to(expert_ids_, count);
  float* weights = grow_to(routing_weights_, count);
  for_rows(rows, width, [&](Size row) {
    route_row(floats(scores) + row * score_stride, experts, top_k, renormalize, ids + row * top_k,
              weights + row * top_k);
    std::fill_n(floats(out) + row * width, width, 0.f);
  });
  buckets_.fill(ids, count, experts);

  const Size wave_rows = std::min(count, kWaveRows);
  float *gathered = grow_to(gathered_, wave_rows * width), *gates = grow_to(gates_, wave_rows * 2 * inner);
  float* hidden = grow_to(hidden_, wave_rows * inner);
  for (Size first = 0, end; first < count; first = end) {
    // A wave ends where an expert's rows end, unless a single expert has more rows than a wave holds.
    end = std::upper_bound(buckets_.starts.begin(), buckets_.starts.end(), first + wave_rows)[-1];
    if (end <= first) end = first + wave_rows;
    const int32_t* members = &buckets_.members[first];
    for_rows(end - first, width, [&](Size i) {
      std::memcpy(gathered + i * width, floats(x) + members[i] / top_k * x_stride, width * sizeof(float));
    });
    apply_experts(up, first, end, gathered, gates);
    for_rows(end - first, inner, [&](Size i) {
      routines_.activate(kind, gates + 2 * i * inner, gates + (2 * i + 1) * inner, hidden + i * inner, inner);
    });
    apply_experts(down, first, end, hidden, gathered);
    // Tasks split the columns, so each row's experts are summed in the order of their ids however the waves fall.
    for_rows(ceil_div(width, kStripe), (end - first) * kStripe, [&](Size stripe) {
      const Size column = stripe * kStripe, columns = std::min(kStripe, width - column);
      for (Size i = 0; i < end - first; i++) {
        float* to = floats(out) + members[i] / top_k * width + column;
        routines_.add_scaled(to, gathered + i * width + column, weights[members[i]], columns);
      }
    });
  }
}

}  // namespace hotseat

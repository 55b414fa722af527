// Mixtures of experts. Rows are grouped by expert, so that each matrix is read once.
#include <cmath>

#include "cpu.h"

namespace hotseat {
namespace {

// Rows go through their experts in waves of at most this many, which bounds the scratch space.
constexpr Size kWaveRows = 512;
// The number of columns in one task of summing the experts' outputs.
constexpr Size kStripe = 256;

// The indices of the `top_k` highest ratings, best first. They are distinct even if the ratings are NaN.
void find_best(const float* ratings, Size count, Size top_k, int32_t* ids) {
  for (Size index = 0; index < count; index++) {
    Size place = std::min(index, top_k);
    for (; place > 0 && ratings[index] > ratings[ids[place - 1]]; place--) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = int32_t(index);
  }
}

// Rules out the experts that are not in one of the best groups.
void keep_best_groups(const Mixture& mixture, float* ratings, Size experts, float* group_ratings) {
  const Size size = experts / mixture.groups;
  for (Size group = 0; group < mixture.groups; group++) {
    const float* members = ratings + group * size;
    int32_t best[2];
    find_best(members, size, 2, best);
    group_ratings[group] = members[best[0]] + members[best[1]];
  }
  for (Size group = 0; group < mixture.groups; group++) {
    Size better = 0;
    for (Size other = 0; other < mixture.groups; other++) {
      const float theirs = group_ratings[other], own = group_ratings[group];
      better += theirs > own || (theirs == own && other < group);
    }
    if (better >= mixture.top_groups) std::fill_n(ratings + group * size, size, -INFINITY);
  }
}

void route_by_softmax(const Mixture& mixture, const float* scores, Size experts, int32_t* ids, float* weights) {
  const Size top_k = mixture.top_k;
  const bool renormalize = mixture.renormalize;
  find_best(scores, experts, top_k, ids);
  const float peak = scores[ids[0]];
  float total = 0.f;
  for (Size i = 0; i < (renormalize ? top_k : experts); i++) total += std::exp(scores[renormalize ? ids[i] : i] - peak);
  for (Size i = 0; i < top_k; i++) weights[i] = std::exp(scores[ids[i]] - peak) / total;
}

// `ratings` is scratch space for one float for each expert and each group.
void route_by_sigmoid(const Mixture& mixture, const float* scores, Size experts, int32_t* ids, float* weights,
                      float* ratings) {
  const float* bias = floats(mixture.choice_bias);
  // Large scores all have a sigmoid of 1, so the scores themselves are compared where that gives the same order.
  const bool rated = bias || mixture.groups > 1;
  for (Size i = 0; rated && i < experts; i++) ratings[i] = sigmoid(scores[i]) + (bias ? bias[i] : 0.f);
  if (mixture.groups > 1) keep_best_groups(mixture, ratings, experts, ratings + experts);
  find_best(rated ? ratings : scores, experts, mixture.top_k, ids);
  float total = 0.f;
  for (Size i = 0; i < mixture.top_k; i++) total += weights[i] = sigmoid(scores[ids[i]]);
  // Every sigmoid of a row may round to zero.
  for (Size i = 0; mixture.renormalize && i < mixture.top_k; i++) weights[i] /= total + 1e-20f;
}

}  // namespace

// Multiplies the buckets' members from `first` up to `end`, which are the rows of x, by their experts' matrices.
void Cpu::apply_experts(const Experts& experts, Address biases, Size first, Size end, float* x, float* out) {
  matmuls_.clear();
  for (size_t expert = 0; expert < experts.matrices->size(); expert++) {
    const Matrix& weight = (*experts.matrices)[expert];
    Size row = std::max<Size>(buckets_.starts[expert], first) - first;
    Size rows = std::min<Size>(buckets_.starts[expert + 1], end) - first - row;
    if (rows <= 0) continue;
    const float* bias = biases ? floats(biases) + expert * weight.out : nullptr;
    matmuls_.push_back({{{x + row * weight.in, weight.in}, {out + row * weight.out, weight.out}, weight, bias}, rows});
  }
  multiply();
}

void Cpu::mix_experts(const Mixture& mixture, Address x, Size x_stride, Address scores, Size score_stride, Size rows,
                      Address out) {
  const Matrix &up = mixture.up.matrices->at(0), &down = mixture.down.matrices->at(0);
  const Size experts = mixture.up.matrices->size(), width = up.in, inner = down.in;
  const Size top_k = mixture.top_k, count = rows * top_k;
  int32_t* ids = grow_to(expert_ids_, count);
  float* weights = grow_to(routing_weights_, count);
  const Size rated = mixture.sigmoid ? experts + mixture.groups : 0;
  float* ratings = grow_to(ratings_, rows * rated);
  for_rows(rows, width, [&](Size row) {
    const float* row_scores = floats(scores) + row * score_stride;
    const Size first = row * top_k;
    if (mixture.sigmoid) {
      route_by_sigmoid(mixture, row_scores, experts, ids + first, weights + first, ratings + row * rated);
    } else {
      route_by_softmax(mixture, row_scores, experts, ids + first, weights + first);
    }
    for (Size i = first; mixture.scales && i < first + top_k; i++) weights[i] *= floats(mixture.scales)[ids[i]];
    std::fill_n(floats(out) + row * width, width, 0.f);
  });
  buckets_.fill(ids, count, experts);

  const Size wave_rows = std::min(count, kWaveRows);
  float *gathered = grow_to(gathered_, wave_rows * width), *gates = grow_to(gates_, wave_rows * up.out);
  float* hidden = grow_to(hidden_, wave_rows * inner);
  for (Size first = 0, end; first < count; first = end) {
    // A wave ends where an expert's rows end, unless a single expert has more rows than a wave holds.
    end = std::upper_bound(buckets_.starts.begin(), buckets_.starts.end(), first + wave_rows)[-1];
    if (end <= first) end = first + wave_rows;
    const int32_t* members = &buckets_.members[first];
    for_rows(end - first, width, [&](Size i) {
      const float weight = mixture.weights_inputs ? weights[members[i]] : 1.f;
      routines_.combine(floats(x) + members[i] / top_k * x_stride, weight, nullptr, 0.f, gathered + i * width, width);
    });
    apply_experts(mixture.up, mixture.up_bias, first, end, gathered, gates);
    for_rows(end - first, inner, [&](Size i) {
      const float *gate = gates + i * up.out, *factor = mixture.gated ? gate + inner : nullptr;
      routines_.activate(mixture.activation, mixture.limit, gate, factor, hidden + i * inner, inner);
    });
    apply_experts(mixture.down, mixture.down_bias, first, end, hidden, gathered);
    // Tasks split the columns, so each row's experts are summed in the order of their ids however the waves fall.
    for_rows(ceil_div(width, kStripe), (end - first) * kStripe, [&](Size stripe) {
      const Size column = stripe * kStripe, columns = std::min(kStripe, width - column);
      for (Size i = 0; i < end - first; i++) {
        float* to = floats(out) + members[i] / top_k * width + column;
        const float weight = mixture.weights_inputs ? 1.f : weights[members[i]];
        routines_.combine(to, 1.f, gathered + i * width + column, weight, to, columns);
      }
    });
  }
}

}  // namespace hotseat

// The causal convolution and the recurrence of gated delta rule and Mamba-2 layers.
//
// Prompts go token by token, as decoding does, so a token's bits do not depend on how its sequence was cut into steps.
// Both routines work on a copy of their part of the state, since a sequence may store to its own source at any row.
#pragma once

#include "rowwise.h"
#include "wide.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace hotseat {
namespace {

__attribute__((flatten)) void convolve(const Convolution& op, const SequenceRows& rows, Size first_channel,
                                       float* earlier) {
  const Size channels = op.states.channels, kept = op.states.width - 1;
  const Size count = min(kConvolutionChannels, channels - first_channel), bytes = count * sizeof(float);
  auto stored = [&](Size slot, Size i) { return op.states.inputs + (slot * kept + i) * channels + first_channel; };
  auto input = [&](Size row) {
    if (row < rows.first) return earlier + (row - rows.first + kept) * kConvolutionChannels;
    return op.x.data + row * op.x.stride + first_channel;
  };
  for (Size i = 0; i < kept; i++) {
    float* to = input(rows.first - kept + i);
    rows.source < 0 ? std::memset(to, 0, bytes) : std::memcpy(to, stored(rows.source, i), bytes);
  }
  for (Size row = rows.first; row < rows.end; row++) {
    float* out = op.out.data + row * op.out.stride + first_channel;
    const float *ahead = input(min(row + 2, rows.end - 1)), *weights = op.weight + first_channel;
    for_lanes(count, [&](Size i, Size lanes) {
      // Rows lie too far apart for the hardware prefetcher.
      __builtin_prefetch(ahead + i, 0, 2);
      __builtin_prefetch(out + 2 * op.out.stride + i, 1, 2);
      Vec sum = op.bias ? load(op.bias + first_channel + i, lanes) : Vec{};
      for (Size tap = 0; tap <= kept; tap++) {
        sum = fma(load(input(row - kept + tap) + i, lanes), load(weights + tap * channels + i, lanes), sum);
      }
      store(out + i, times_sigmoid(sum, sum), lanes);
    });
    if (op.targets[row] < 0) continue;
    for (Size i = 0; i < kept; i++) std::memcpy(stored(op.targets[row], i), input(row + 1 - kept + i), bytes);
  }
}

constexpr Size kStateVectors = kStateColumns / kWideLanes;

// Copies a tile of a state, whose rows have `width` columns, between the scratch space and a slot.
void copy_tile(float* to, Size to_stride, const float* from, Size from_stride, Size rows, Size width) {
  if (width == kStateColumns) return void(std::memcpy(to, from, rows * width * sizeof(float)));
  for (Size k = 0; k < rows; k++) std::memcpy(to + k * to_stride, from + k * from_stride, width * sizeof(float));
}

// A token takes one pass over the tile. The delta rule needs key @ state before it can update the state, so each pass
// also computes that for the next token, in the same order as the extra pass before the first token does.
template <bool kDelta>
NOINLINE void recur_tile(const Recurrence& op, const SequenceRows& rows, Size head, Size column, float* state) {
  const Size size = op.states.key_size, width = min(kStateColumns, op.states.value_size - column);
  auto stored = [&](Size slot) {
    return op.states.matrices + ((slot * op.states.heads + head) * op.states.value_size + column) * size;
  };
  if (rows.source < 0 || width < kStateColumns) std::memset(state, 0, size * kStateColumns * sizeof(float));
  if (rows.source >= 0) copy_tile(state, kStateColumns, stored(rows.source), width, size, width);

  const float* query = op.queries_and_keys + (head / op.group * op.rows + rows.first) * 2 * size;
  Wide recalled[kStateVectors] = {};
  for (Size k = 0; kDelta && k < size; k++) {
    UNROLL for (Size v = 0; v < kStateVectors; v++) {
      accumulate(recalled[v], splat_wide(query[size + k]), load_wide(state + k * kStateColumns + v * kWideLanes));
    }
  }

  for (Size row = rows.first; row < rows.end; row++, query += 2 * size) {
    const StateUpdate update = op.updates[head * op.rows + row];
    const float *key = query + size, *next_key = row + 1 < rows.end ? key + 2 * size : key;
    const float* values = head_of(op.values, row, head) + column;
    float* out = head_of(op.out, row, head) + column;
    // Rows lie too far apart for the hardware prefetcher.
    UNROLL for (Size i = 0; i <= kStateColumns; i += kStateColumns / 2) {
      __builtin_prefetch(values + 4 * op.values.row_stride + i);
      __builtin_prefetch(out + 4 * op.out.row_stride + i, 1);
    }
    Wide added[kStateVectors], sums[kStateVectors];
    UNROLL for (Size v = 0; v < kStateVectors; v++) {
      Wide value = load_wide(values + v * kWideLanes, width - v * kWideLanes);
      added[v] = (kDelta ? value - recalled[v] * update.decay : value) * update.strength;
      sums[v] = op.skip ? value * op.skip[head] : Wide{};
      recalled[v] = Wide{};
    }
    for (Size k = 0; k < size; k++) {
      const Wide key_k = splat_wide(key[k]), query_k = splat_wide(query[k]), next_key_k = splat_wide(next_key[k]);
      UNROLL for (Size v = 0; v < kStateVectors; v++) {
        float* at = state + k * kStateColumns + v * kWideLanes;
        Wide updated = fma(key_k, added[v], load_wide(at) * update.decay);
        store(at, updated);
        accumulate(sums[v], query_k, updated);
        if (kDelta) accumulate(recalled[v], next_key_k, updated);
      }
    }
    UNROLL for (Size v = 0; v < kStateVectors; v++) store(out + v * kWideLanes, sums[v], width - v * kWideLanes);
    if (op.targets[row] >= 0) copy_tile(stored(op.targets[row]), width, state, kStateColumns, size, width);
  }
}

void recur(const Recurrence& op, const SequenceRows& rows, Size head, Size first_column, float* scratch) {
#ifdef __SSE__
  // A decaying state passes through the subnormal numbers, which many x86 CPUs compute on a hundred times more slowly.
  constexpr unsigned kFlushToZero = 0x8000, kSubnormalsAreZero = 0x40;
  const unsigned modes = _mm_getcsr();
  _mm_setcsr(modes | kFlushToZero | kSubnormalsAreZero);
#endif
  (op.delta ? recur_tile<true> : recur_tile<false>)(op, rows, head, first_column, scratch);
#ifdef __SSE__
  _mm_setcsr(modes);
#endif
}

}  // namespace
}  // namespace hotseat

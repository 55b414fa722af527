// Paged attention. The query heads that share a KV head go through the cache together, in one tile.
#pragma once

#include "tile.h"

namespace hotseat {
namespace {

// The elements that one block takes for one KV head's values.
INLINE Size value_page_size(const Cache& cache) { return ceil_div(cache.value_size, kPanel) * kPanel * kPanel; }

template <class T>
void write_slot(const Cache& cache, const float* keys, const float* values, Size slot) {
  Size size = cache.head_size, offset = slot % kPanel;
  for (Size head = 0; head < cache.kv_heads; head++) {
    Size page = slot / kPanel * cache.kv_heads + head;
    T* key = static_cast<T*>(cache.keys) + page * size * kPanel + offset;
    for (Size i = 0; i < size; i++) put(key + i * kPanel, keys[head * size + i]);
    if (!cache.values) continue;
    T* value = static_cast<T*>(cache.values) + page * value_page_size(cache) + offset * kPanel;
    for (Size first = 0; first < cache.value_size; first += kPanel, value += kPanel * kPanel) {
      const float* from = values + head * size + first;
      for (Size i = 0; i < kPanel; i += kLanes) put(value + i, load(from + i, size - first - i));
    }
  }
}

void write_kv(const Cache& cache, const float* keys, const float* values, Size slot) {
  (cache.type == Type::float32 ? write_slot<float> : write_slot<Fp16>)(cache, keys, values, slot);
}

// The keys from `first` up to `end`.
struct KeyRange {
  Size first, end;
};

INLINE Size position_of(const Attention& op, const AttentionTile& at, Size row) {
  return at.first_position + row / op.group;
}

INLINE KeyRange visible_to(const Attention& op, const AttentionTile& at, Size row) {
  Size position = position_of(op, at, row);
  return {first_key(op, position), op.causal ? position + 1 : min(position + op.window, at.context)};
}

// The scores are not scaled yet, so the bias is divided by the scale. `own` is where the query's own key is.
void add_position_bias(const Attention& op, float* scores, KeyRange visible, Size own, Size head) {
  const float *bias = op.position_bias + head * (2 * op.reach + 1) + op.reach, factor = 1.f / op.scale;
  const float behind = bias[-op.reach] * factor, ahead = bias[op.reach] * factor;
  const Size near_end = min(own + op.reach, visible.end);
  Size key = visible.first;
  for (; key < own - op.reach; key++) scores[key] += behind;
  for (; key < near_end; key++) scores[key] += bias[key - own] * factor;
  for (; key < visible.end; key++) scores[key] += ahead;
}

// Replaces the visible scores with the numerators of their softmax, and returns the denominator. The other scores up
// to `padded` become zeros, and each key keeps its SIMD lane, so a row's bits do not depend on the tile that it is in.
float softmax(const Attention& op, float* scores, KeyRange visible, Size padded, Size head) {
  const Size first = visible.first / kLanes * kLanes, last = (visible.end - 1) / kLanes * kLanes;
  float scale = op.scale;
  if (op.cap != 0.f) {
    for (Size i = first; i <= last; i += kLanes) store(scores + i, tanh(load(scores + i) * (op.scale / op.cap)));
    scale = op.cap;
  }
  const Vec masked = splat(-__builtin_inff());
  store(scores + first, blend(first_lanes(visible.first - first), masked, load(scores + first)));
  store(scores + last, blend(first_lanes(visible.end - last), load(scores + last), masked));

  Vec peaks = masked;
  for (Size i = first; i <= last; i += kLanes) peaks = maximum(load(scores + i), peaks);
  float peak = peaks[0];
  for (Size i = 1; i < kLanes; i++) peak = peaks[i] > peak ? peaks[i] : peak;

  Vec total = {};
  for (Size i = 0; i < first; i += kLanes) store(scores + i, Vec{});
  for (Size i = first; i <= last; i += kLanes) {
    Vec weights = exp((load(scores + i) - peak) * scale);
    // Weights this small change no sum, but their products would be subnormal, which is slow on some CPUs.
    weights = blend(weights < 1e-20f, Vec{}, weights);
    store(scores + i, weights);
    total += weights;
  }
  for (Size i = last + kLanes; i < padded; i += kLanes) store(scores + i, Vec{});
  // If a sink is so large that this overflows, the output is zero, as it should be.
  return op.sinks ? sum(total) + __builtin_expf(op.sinks[head] - peak * scale) : sum(total);
}

// Turns up to kPanel elements of a block's keys into one panel of its values, for a latent cache.
template <class T>
NOINLINE void keys_to_values(const T* keys, Size elements, float* panel) {
  for (Size first = 0; first < kPanel; first += kLanes) {
    for (Size token = 0; token < kPanel; token += kLanes) {
      Vec rows[kLanes];
      UNROLL for (Size i = 0; i < kLanes; i++) rows[i] = load(keys + min(first + i, elements - 1) * kPanel + token);
      store_transposed(panel + token * kPanel + first, kPanel, rows);
    }
  }
}

template <int R, class T, bool kLatent>
void attend_rows(const Attention& op, const AttentionTile& at, float* scratch) {
  const Cache& cache = op.cache;
  const Size size = cache.head_size;
  // From here on, keys are counted from the first block that some row sees.
  const Size start = visible_to(op, at, at.first_row).first, skipped = start / kPanel * kPanel;
  const Size length = visible_to(op, at, at.first_row + R - 1).end - skipped, blocks = ceil_div(length, kPanel);
  const int32_t* table = at.blocks + start / kPanel;
  auto page = [&](Size block) { return Size(table[min(block, blocks - 1)]) * cache.kv_heads + at.kv_head; };
  auto head_of_row = [&](int r) { return at.kv_head * op.group + (at.first_row + r) % op.group; };

  const float* queries[R];
  float *scores[R], *out[R];
  for (int r = 0; r < R; r++) {
    Size token = (at.first_row + r) / op.group, head = head_of_row(r);
    queries[r] = op.queries.data + (at.first_token + token) * op.queries.stride + head * size;
    out[r] = op.out.data + (at.first_token + token) * op.out.stride + head * cache.value_size;
    scores[r] = scratch + r * blocks * kPanel;
  }

  // Blocks are scattered in memory, so the hardware prefetcher cannot predict the next one.
  const T* keys = static_cast<const T*>(cache.keys);
  for (Size block = 0; block < blocks; block++) {
    Prefetch ahead = {keys + page(block + 2) * size * kPanel, kTwoSteps<T>};
    Tile<R, 1> tile;
    tile.add(queries, 0, keys + page(block) * size * kPanel, 0, size, ahead);
    tile.write(scores, block * kPanel, kPanel);
  }

  float totals[R];
  for (int r = 0; r < R; r++) {
    KeyRange visible = visible_to(op, at, at.first_row + r);
    visible = {visible.first - skipped, visible.end - skipped};
    if (op.position_bias) {
      add_position_bias(op, scores[r], visible, position_of(op, at, at.first_row + r) - skipped, head_of_row(r));
    }
    totals[r] = softmax(op, scores[r], visible, blocks * kPanel, head_of_row(r));
  }

  const T* values = kLatent ? keys : static_cast<const T*>(cache.values);
  const Size page_size = kLatent ? size * kPanel : value_page_size(cache);
  auto add_values = [&](auto panels, Size panel) {
    const T* first = values + panel * kPanel * kPanel;
    Tile<R, decltype(panels)::value> tile;
    for (Size block = 0, from = start - skipped; block < blocks; block++, from = 0) {
      Size tokens = min(kPanel, length - block * kPanel) - from;
      Prefetch ahead = {first + page(block + 4) * page_size, kTwoSteps<T>};
      const T* steps = first + page(block) * page_size;
      if constexpr (kLatent) {
        alignas(sizeof(Vec)) float transposed[kPanel * kPanel];
        keys_to_values(steps, cache.value_size - panel * kPanel, transposed);
        tile.add(scores, block * kPanel + from, transposed + from * kPanel, 0, tokens, ahead);
      } else {
        tile.add(scores, block * kPanel + from, steps + from * kPanel, kPanel * kPanel, tokens, ahead);
      }
    }
    tile.write(out, panel * kPanel, cache.value_size - panel * kPanel);
  };
  if constexpr (kLatent) {
    for (Size panel = 0; panel * kPanel < cache.value_size; panel++) add_values(Count<1>(), panel);
  } else {
    for_panels<R>(0, ceil_div(cache.value_size, kPanel), add_values);
  }
  for (int r = 0; r < R; r++) {
    for (Size i = 0; i < cache.value_size; i++) out[r][i] /= totals[r];
  }
}

void attend(const Attention& op, const AttentionTile& at, float* scratch) {
  with_rows(at.rows, [&](auto r) {
    constexpr int R = decltype(r)::value;
    const bool full = op.cache.type == Type::float32;
    if (op.cache.values) return (full ? attend_rows<R, float, false> : attend_rows<R, Fp16, false>)(op, at, scratch);
    (full ? attend_rows<R, float, true> : attend_rows<R, Fp16, true>)(op, at, scratch);
  });
}

}  // namespace
}  // namespace hotseat

// The matmul for bfloat16 weights on x86. Weights and activations become 16-bit integers, so that one instruction
// multiplies two inputs. Each is rounded about a tenth as coarsely as bfloat16 itself rounds.
//
// A sum of products is at most the product of the two vectors' lengths. So both are scaled by their length in a span of
// kInt16Span inputs, and a span's sum is exact in 32 bits. Spans are added up in order, whatever the tile's shape.
#pragma once

#include "int8.h"

namespace hotseat {
namespace {

// A panel's first line has a scale for each output. Each further one has, for each output, the weights of two inputs.
union Int16Line {
  float scales[kPanel];
  int16_t pairs[kPanel][2];
};

// A panel's lines of weights come in twos, padded with zeros.
INLINE Size int16_steps(Size in) { return 2 * ceil_div(in, 4); }

// The square of this is below 2^31, also after rounding has added up to 8 to it.
constexpr float kMaxLength = 46000.f;
// avx512.cpp adds a weight to an activation, and the sum must fit 16 bits.
constexpr float kMaxValue = 16383.f;

// The least scale at which a span's integers are within both limits. It is NaN if any input is.
__attribute__((flatten)) float span_scale(const float* x, Size width) {
  const float peak = peak_of(x, width), inverse = peak > 1e-30f ? kMaxValue / peak : 0.f;
  Vec squares = {};
  for_lanes(width, [&](Size i, Size lanes) {
    const Vec scaled = load(x + i, lanes) * inverse;
    squares = fma(scaled, scaled, squares);
  });
  const float length = __builtin_sqrtf(sum(squares));
  return peak / kMaxValue * (length > kMaxLength ? length / kMaxLength : 1.f);
}

INLINE float inverse_of(float scale) { return scale > 1e-34f ? 1.f / scale : 0.f; }

// The sum of x[0] * x[2] + x[1] * x[3] over each run of four, which avx512.cpp needs. `x` is padded with zeros.
INLINE int32_t cross_products(const int16_t* x, Size width) {
  Ints sums = {};
  Size k = 0;
  for (; k + 2 * kLanes <= width; k += 2 * kLanes) {
    const Ints pairs = read<Ints>(x + k);
    accumulate_pairs(sums, pairs, Ints{pairs[1], 0, pairs[3], 0, pairs[5], 0, pairs[7], 0});
  }
  int32_t total = sums[0] + sums[2] + sums[4] + sums[6];
  for (; k < width; k += 4) total += x[k] * x[k + 2] + x[k + 1] * x[k + 3];
  return total;
}

void quantize_spans(const Linear& op, Size row, const float* x) {
  const Size in = op.weight.in;
  QuantParams* params = op.x_params + row * ceil_div(in, kInt16Span);
  for (Size first = 0; first < in; first += kInt16Span, params++) {
    const Size width = min(kInt16Span, in - first);
    params->scale = span_scale(x + first, width);
    int16_t* to = op.quantized_x + row * quantized_width(in) + first;
    round_to_int16(x + first, width, inverse_of(params->scale), to);
    params->sum = cross_products(to, width);
  }
}

void pack_int16(Int16Line* lines, const Bf16* from, Size columns, Size depth) {
  if (columns < kPanel || depth % 4) std::memset(lines, 0, (1 + int16_steps(depth)) * sizeof(Int16Line));
  float span[kInt16Span];
  int16_t rounded[kInt16Span];
  auto read_span = [&](Size column, Size first) {
    const Size width = min(kInt16Span, depth - first);
    for (Size k = 0; k < width; k++) {
      const uint32_t bits = uint32_t(from[column * depth + first + k].bits) << 16;
      span[k] = read<float>(&bits);
    }
    return width;
  };
  for (Size column = 0; column < columns; column++) {
    float& scale = lines->scales[column] = 0.f;
    for (Size first = 0; first < depth; first += kInt16Span) {
      const float least = span_scale(span, read_span(column, first));
      if (least > scale || least != least) scale = least;
    }
  }
  // The writes are strided, so all columns of a span are done while its lines are in the L1 cache.
  for (Size first = 0; first < depth; first += kInt16Span) {
    for (Size column = 0; column < columns; column++) {
      const Size width = read_span(column, first);
      round_to_int16(span, width, inverse_of(lines->scales[column]), rounded);
      for (Size k = 0; k < width; k += 2) std::memcpy(lines[1 + (first + k) / 2].pairs[column], rounded + k, 4);
    }
  }
}

void embed_row(const Int16Line* panels, Size width, Size id, float* out) {
  const Int16Line* lines = panels + id / kPanel * (1 + int16_steps(width));
  for (Size k = 0; k < width; k++) out[k] = lines->scales[id % kPanel] * lines[1 + k / 2].pairs[id % kPanel][k % 2];
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Int16Line* panels, Size row, Size column, Prefetch ahead) {
  const Size steps = int16_steps(op.weight.in), lines = 1 + steps, spans = ceil_div(op.weight.in, kInt16Span);
  const Size stride = quantized_width(op.weight.in);
  const int16_t* x = op.quantized_x + row * stride;
  const char* next = static_cast<const char*>(ahead.next);
  Tile<R, P> tile;
  for (Size span = 0, step = 0; span < spans; span++) {
    Ints sums[R][2 * P];
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = Ints{};
    }
    for (const Size end = min(steps, step + kInt16Span / 2); step < end; step++, next += ahead.step) {
      UNROLL for (int p = 0; p < P; p++) {
        __builtin_prefetch(next + p * lines * sizeof(Int16Line), 0, 2);
        const auto& pairs = panels[p * lines + 1 + step].pairs;
        const Ints low = read<Ints>(pairs[0]), high = read<Ints>(pairs[kLanes]);
        UNROLL for (int r = 0; r < R; r++) {
          const Ints pair = Ints{} + read<int32_t>(x + r * stride + 2 * step);
          accumulate_pairs(sums[r][2 * p], pair, low);
          accumulate_pairs(sums[r][2 * p + 1], pair, high);
        }
      }
    }
    UNROLL for (int r = 0; r < R; r++) {
      const Vec scale = splat(op.x_params[(row + r) * spans + span].scale);
      UNROLL for (int v = 0; v < 2 * P; v++) {
        tile.sums[r][v] = fma(__builtin_convertvector(sums[r][v], Vec), scale, tile.sums[r][v]);
      }
    }
  }
  UNROLL for (int v = 0; v < 2 * P; v++) {
    const Vec scales = load(panels[v / 2 * lines].scales + v % 2 * kLanes);
    UNROLL for (int r = 0; r < R; r++) tile.sums[r][v] *= scales;
  }
  write_output(op, tile, row, column);
}

}  // namespace
}  // namespace hotseat

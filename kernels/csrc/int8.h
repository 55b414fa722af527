// The matmul for weights that Hotseat quantized to int8. Activations are quantized to int16, so sums within a group
// are exact, and one instruction multiplies two inputs. Groups are added up in order, whatever the tile's shape.
#pragma once

#include "rowwise.h"
#include "tile.h"

namespace hotseat {
namespace {

// The weights of one panel for kGroup inputs. A step holds, for each of the kPanel outputs, the weights of two inputs.
struct Int8Group {
  Bf16 scales[kPanel];
  int8_t steps[kGroup / 2][kPanel][2];
};

#ifdef __AVX2__

INLINE Ints load_pairs(const int8_t* from) { return Ints(_mm256_cvtepi8_epi16(read<__m128i>(from))); }
// This is assembly because GCC would otherwise keep products in registers that the sums need.
// Without the copy, GCC may leave the array of sums in memory.
INLINE void accumulate_pairs(Ints& sum, Ints a, Ints b) {
  Ints product, copy = sum;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(copy), "=&x"(product) : "x"(a), "x"(b));
  sum = copy;
}

#else

INLINE Ints load_pairs(const int8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(32)));
  return Ints(__builtin_convertvector(read<Bytes>(from), Shorts));
}
INLINE Ints low_halves(Ints pairs) { return Ints(Bits(pairs) << 16) >> 16; }
INLINE void accumulate_pairs(Ints& sum, Ints a, Ints b) {
  sum += low_halves(a) * low_halves(b) + (a >> 16) * (b >> 16);
}

#endif

// The largest absolute value, or NaN if any is.
__attribute__((flatten)) float peak_of(const float* x, Size width) {
  // Read as integers, absolute values are ordered as the floats are, with NaN the largest.
  Ints peaks = {};
  for_lanes(width, [&](Size i, Size lanes) {
    Ints magnitudes = Ints(load(x + i, lanes)) & 0x7fffffff;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  });
  int32_t bits = 0;
  for (Size i = 0; i < kLanes; i++) bits = peaks[i] > bits ? peaks[i] : bits;
  return read<float>(&bits);
}

// `to` is zero-padded to whole vectors.
INLINE void round_to_int16(const float* x, Size width, float factor, int16_t* to) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  for (Size i = 0; i < width; i += kLanes) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    Vec shifted = load(x + i, width - i) * factor + 0x1.8p23f;
    Shorts rounded = __builtin_convertvector(Ints(shifted), Shorts);
    std::memcpy(to + i, &rounded, sizeof rounded);
  }
}

// Quantizes activations to int16 and returns the scale, which is NaN if any is.
float quantize(const float* x, Size width, int16_t* to) {
  const float peak = peak_of(x, width);
  round_to_int16(x, width, peak > 1e-30f ? 32767.f / peak : 0.f, to);
  return peak / 32767.f;
}

void embed_row(const Int8Group* panels, Size width, Size id, float* out) {
  const Int8Group* groups = panels + id / kPanel * ceil_div(width, kGroup);
  for (Size k = 0; k < width; k++) {
    const Int8Group& group = groups[k / kGroup];
    uint32_t scale = uint32_t(group.scales[place_in_step(group.scales, id % kPanel)].bits) << 16;
    out[k] = read<float>(&scale) * group.steps[k % kGroup / 2][id % kPanel][k % 2];
  }
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Int8Group* panels, Size row, Size column, Prefetch ahead) {
  const Size groups = ceil_div(op.weight.in, kGroup), stride = groups * kGroup;
  // A row may hold garbage past its end, which is harmless because the weights there are zeros.
  const int16_t* x = op.quantized_x + row * stride;
  const char* next = static_cast<const char*>(ahead.next);
  Tile<R, P> tile;
  for (const Int8Group* group = panels; group < panels + groups; group++, x += kGroup) {
    Ints sums[R][2 * P];
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = Ints{};
    }
    _Pragma("GCC unroll 1") for (Size first = 0; first < kGroup / 2; first += 2, next += ahead.step) {
      UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(next + p * groups * sizeof(Int8Group), 0, 2);
      UNROLL for (Size step = first; step < first + 2; step++) {
        UNROLL for (int p = 0; p < P; p++) {
          const auto& pairs = group[p * groups].steps[step];
          Ints low = load_pairs(pairs[0]), high = load_pairs(pairs[kLanes]);
          UNROLL for (int r = 0; r < R; r++) {
            Ints pair = Ints{} + read<int32_t>(x + r * stride + 2 * step);
            accumulate_pairs(sums[r][2 * p], pair, low);
            accumulate_pairs(sums[r][2 * p + 1], pair, high);
          }
        }
      }
    }
    UNROLL for (int p = 0; p < P; p++) {
      Vec scales[2];
      load_step(group[p * groups].scales, scales[0], scales[1]);
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int v = 2 * p; v < 2 * p + 2; v++) {
          tile.sums[r][v] = fma(__builtin_convertvector(sums[r][v], Vec), scales[v % 2], tile.sums[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < 2 * P; v++) tile.sums[r][v] *= op.x_params[row + r].scale;
  }
  write_output(op, tile, row, column);
}

}  // namespace
}  // namespace hotseat

// Packing and multiplying NVFP4 and MXFP4 matrices, at 4 bits a weight and one byte a scale.
//
// A panel starts with a cache line of float32 row scales. Then each line of byte scales is followed by the values of
// its kLineSpans spans. Doubled, FP4's values are integers, so they are multiplied as quantized.h multiplies int4.
#pragma once

#include "quantized.h"

namespace hotseat {
namespace {

struct Fp4 : Int4 {};

template <>
constexpr Size kLineInputs<Fp4> = kLineInputs<Int4>;
constexpr Size kLineSpans = kLine / kPanel;

// A weight is stored as the rank of its value. kLevels has twice the value of each rank, plus kLevelOffset. So no level
// is negative and the first is zero, and one byte shuffle turns 16-bit ranks into 16-bit levels.
constexpr uint8_t kRanks[16] = {7, 8, 9, 10, 11, 12, 13, 14, 7, 6, 5, 4, 3, 2, 1, 0};
alignas(16) constexpr uint8_t kLevels[16] = {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24};
constexpr int32_t kLevelOffset = 12;

#ifdef __AVX2__

INLINE Ints levels(const uint8_t* table, Ints ranks) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(ranks)));
}
INLINE Bits load_bytes(const Fp4* from) {
  return Bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
// Reads E4M3 numbers, and gives them kFp8ToFp16 times too small.
INLINE Vec load_e4m3(const Fp4* from) {
  __m128i extended = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
  return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(extended, 7), _mm_set1_epi16(int16_t(0xbf80))));
}

#else

INLINE Ints levels(const uint8_t* table, Ints ranks) {
  Ints found;
  _Pragma("GCC unroll 1") for (Size i = 0; i < kLanes; i++) {
    found[i] = table[ranks[i] & 15] | table[ranks[i] >> 16] << 16;
  }
  return found;
}
INLINE Bits load_bytes(const Fp4* from) {
  using Bytes = uint8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(read<Bytes>(from), Bits);
}
INLINE Vec load_e4m3(const Fp4* from) {
  // Shifted into place, the bits read as a float that is 2^120 too small, subnormals included.
  Bits bits = load_bytes(from);
  return Vec((bits & 0x7f) << 20 | (bits & 0x80) << 24) * (0x1p120f / kFp8ToFp16);
}

#endif

// Reads E8M0 numbers. The smallest, 2^-127, would be subnormal, and is read as zero.
INLINE Vec load_e8m0(const Fp4* from) { return Vec(load_bytes(from) << 23); }

void pack_fp4(Fp4* to, const Matrix& packed, const Quantized& source, Size panel) {
  constexpr Size kInputs = kLineInputs<Fp4>;
  const Size spans = ceil_div(packed.in, packed.span);
  const bool e4m3 = packed.type == Type::nvfp4;
  std::memset(to, 0, packed.panel_bytes);
  for (Size column = 0; column < min(kPanel, packed.out - panel * kPanel); column++) {
    const Size row = panel * kPanel + column;
    const uint8_t* codes = source.values + row * packed.in;
    // The row's scale also undoes the doubling of the values, and what load_e4m3 does to the scales.
    float row_scale = (source.row_scales ? source.row_scales[row] : 1.f) * (e4m3 ? kFp8ToFp16 / 2 : 0.5f);
    Fp4 *line = to + kLine, *scales = nullptr;
    for (Size span = 0, k = 0; span < spans; span++) {
      if (span % kLineSpans == 0) scales = line, line += kLine;
      const uint8_t scale = static_cast<const uint8_t*>(source.scales)[row * spans + span];
      scales[span % kLineSpans * kPanel + column].bits = scale;
      // A NaN scale would be read as a number, so the row's scale is made NaN instead.
      if (scale == 0xff || (e4m3 && scale == 0x7f)) row_scale = __builtin_nanf("");
      for (const Size end = min(k + packed.span, packed.in); k < end; k += kInputs, line += kLine) {
        uint8_t ranks[kInputs];
        UNROLL for (Size i = 0; i < kInputs; i++) ranks[i] = k + i < end ? kRanks[codes[k + i] & 15] : 0;
        put_line(line, column, ranks);
      }
    }
    std::memcpy(to + sizeof(float) * column, &row_scale, sizeof row_scale);
  }
}

template <int R>
INLINE void load_step(const Fp4* line, int step, Ints& low, Ints& high) {
  load_step<R>(static_cast<const Int4*>(line), step, low, high);
  const uint8_t* table = R > 4 ? reload(kLevels) : kLevels;
  low = levels(table, low), high = levels(table, high);
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Fp4* panels, Size row, Size column, Prefetch ahead) {
  const Size in = op.weight.in, span = op.weight.span, spans = ceil_div(in, span);
  const Size stride = quantized_width(in), panel_bytes = op.weight.panel_bytes;
  const bool e4m3 = op.weight.type == Type::nvfp4;
  const int16_t* x = op.quantized_x + row * stride;
  const QuantParams* x_params = op.x_params + row * spans;
  const char* next = static_cast<const char*>(ahead.next);
  const Fp4 *line = panels, *scales = nullptr;
  auto next_line = [&] {
    UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(next + p * panel_bytes, 0, 2);
    next += ahead.step, line += kLine;
  };
  next_line();
  Tile<R, P> tile;
  for (Size index = 0; index < spans; index++, x_params++, scales += kPanel) {
    if (index % kLineSpans == 0) scales = line, next_line();
    Ints sums[R][2 * P];
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = Ints{} - kLevelOffset * x_params[r * spans].sum;
    }
    const int16_t* end = x + min(span, in - index * span);
    _Pragma("GCC unroll 1") do {
      add_line<R, P>(sums, line, panel_bytes, x, stride);
      x += kLineInputs<Fp4>, next_line();
    } while (x < end);
    UNROLL for (int v = 0; v < 2 * P; v++) {
      const Fp4* bytes = scales + v / 2 * panel_bytes + v % 2 * kLanes;
      Vec scale = e4m3 ? load_e4m3(bytes) : load_e8m0(bytes);
      UNROLL for (int r = 0; r < R; r++) {
        Vec sum = __builtin_convertvector(sums[r][v], Vec);
        tile.sums[r][v] = fma(sum * x_params[r * spans].scale, scale, tile.sums[r][v]);
      }
    }
  }
  UNROLL for (int v = 0; v < 2 * P; v++) {
    Vec row_scales = read<Vec>(panels + v / 2 * panel_bytes + v % 2 * sizeof(Vec));
    UNROLL for (int r = 0; r < R; r++) tile.sums[r][v] *= row_scales;
  }
  write_output(op, tile, row, column);
}

}  // namespace
}  // namespace hotseat

// Vectors of eight floats, and the types that weights and the cache are stored in.
#pragma once

#include <cstring>

#include "routines.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
// GCC keeps an array of vectors in registers only if every loop over it is unrolled.
#define UNROLL _Pragma("GCC unroll 8")

namespace hotseat {
namespace {

constexpr Size kLanes = 8;
using Vec = float __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

struct Fp16 {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};

INLINE Size min(Size a, Size b) { return a < b ? a : b; }
INLINE Size max(Size a, Size b) { return a > b ? a : b; }

template <class To>
INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return Vec{x, x, x, x, x, x, x, x}; }

// Given a count, load and store move only that many lanes, so that a row's tail gets the same arithmetic as the rest.
INLINE Vec load(const float* from, Size count = kLanes) {
  if (count >= kLanes) return read<Vec>(from);
  Vec value = {};
  for (Size i = 0; i < count; i++) value[i] = from[i];
  return value;
}

INLINE void store(float* to, Vec value, Size count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(to, &value, sizeof value);
  } else {
    for (Size i = 0; i < count; i++) to[i] = value[i];
  }
}

INLINE Vec blend(Ints mask, Vec yes, Vec no) { return Vec((Ints(yes) & mask) | (Ints(no) & ~mask)); }
INLINE Ints first_lanes(Size count) { return Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count); }
INLINE float sum(Vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

#ifdef __AVX2__

// In a lane where either argument is NaN, maximum and minimum return the second.
INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec minimum(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
// This is assembly because GCC also picks the FMA form that overwrites a factor, and then spills the accumulators.
INLINE void accumulate(Vec& sum, Vec a, Vec b) { asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b)); }
INLINE Vec load(const Fp16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void put(Fp16* to, float x) { to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE void put(Fp16* to, Vec x) {
  __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
}

// Stores lane j of rows[i] at to[j * stride + i].
INLINE void store_transposed(float* to, Size stride, const Vec* rows) {
  Vec pairs[kLanes], quads[kLanes];
  UNROLL for (Size i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  UNROLL for (Size i = 0; i < kLanes; i += 2) {
    const Size from = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  UNROLL for (Size j = 0; j < 4; j++) {
    store(to + j * stride, _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x20));
    store(to + (j + 4) * stride, _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x31));
  }
}

#else

INLINE Vec maximum(Vec a, Vec b) { return blend(a > b, a, b); }
INLINE Vec minimum(Vec a, Vec b) { return blend(a < b, a, b); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE void accumulate(Vec& sum, Vec a, Vec b) { sum += a * b; }

INLINE Vec load(const Fp16* from) {
  using Shorts = uint16_t __attribute__((vector_size(16)));
  Bits bits = __builtin_convertvector(read<Shorts>(from), Bits);
  // Shifted into place, the bits read as a float that is 2^112 too small, subnormals included.
  Bits magnitude = Bits(Vec((bits & 0x7fff) << 13) * 0x1p112f);
  // The sum carries into bit 15 only for the exponent of infinity and NaN.
  Bits not_finite = (Bits{} - (((bits & 0x7c00) + 0x400) >> 15)) & 0x7f800000;
  return Vec(magnitude | not_finite | (bits & 0x8000) << 16);
}

INLINE void put(Fp16* to, float x) {
  uint32_t sign = read<uint32_t>(&x) >> 16 & 0x8000;
  float abs_x = __builtin_fabsf(x);
  uint32_t bits = read<uint32_t>(&abs_x);
  if (!(abs_x < 65520.f)) {
    bits = x != x ? 0x7e00 : 0x7c00;
  } else if (abs_x < 0x1p-14f) {
    bits = uint32_t(__builtin_rintf(abs_x * 0x1p24f));
  } else {
    bits = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;  // new exponent bias; ties go to even
  }
  to->bits = uint16_t(sign | bits);
}
INLINE void put(Fp16* to, Vec x) {
  for (Size i = 0; i < kLanes; i++) put(to + i, x[i]);
}

INLINE void store_transposed(float* to, Size stride, const Vec* rows) {
  for (Size j = 0; j < kLanes; j++) {
    for (Size i = 0; i < kLanes; i++) to[j * stride + i] = rows[i][j];
  }
}

#endif

INLINE void put(float* to, float x) { *to = x; }
INLINE void put(float* to, Vec x) { store(to, x); }

// Loads one step of a panel, which is the kPanel weights of one input, as two vectors.
template <class T>
INLINE void load_step(const T* from, Vec& low, Vec& high) {
  low = load(from);
  high = load(from + kLanes);
}

// bfloat16 is the top half of a float. Each 32-bit lane holds columns i and i + 8, so no shuffle is needed.
INLINE void load_step(const Bf16* from, Vec& low, Vec& high) {
  Bits pairs = read<Bits>(from);
  low = Vec(pairs << 16);
  high = Vec(pairs & 0xffff0000);
}

// The index at which a column's weight is stored within a step.
template <class T>
INLINE Size place_in_step(const T*, Size column) {
  return column;
}
INLINE Size place_in_step(const Bf16*, Size column) { return column % kLanes * 2 + column / kLanes; }

// e^x to about one part in 10^7, with x held within the range of normal floats.
INLINE Vec exp(Vec x) {
  x = maximum(splat(-87.f), minimum(splat(88.f), x));
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  Vec shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));
  Vec n = shifted - 0x1.8p23f;
  Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));  // x - n ln 2, in two parts
  Vec series = splat(1.f / 720);
  series = fma(series, r, splat(1.f / 120));
  series = fma(series, r, splat(1.f / 24));
  series = fma(series, r, splat(1.f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.f));
  series = fma(series, r, splat(1.f));
  return series * Vec((Bits(shifted) + 127) << 23);
}

// Near zero, the form with e^x would lose digits to a subtraction, so a series takes over.
INLINE Vec tanh(Vec x) {
  Vec square = x * x, series = splat(62.f / 2835);
  series = fma(series, square, splat(-17.f / 315));
  series = fma(series, square, splat(2.f / 15));
  series = fma(series, square, splat(-1.f / 3));
  return blend(square < 0.09f, fma(series, square * x, x), 1.f - 2.f / (exp(x + x) + 1.f));
}

// Calls `body` with `data` as a pointer to the float type that it is stored in.
template <class Body>
INLINE void with_type(Type type, void* data, Body body) {
  switch (type) {
    case Type::float32: return body(static_cast<float*>(data));
    case Type::float16: return body(static_cast<Fp16*>(data));
    default: return body(static_cast<Bf16*>(data));
  }
}

}  // namespace
}  // namespace hotseat

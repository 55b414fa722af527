// The widest vector of the instruction set. It is for code in which lanes never mix, so the width changes no bits.
#pragma once

#include "simd.h"

namespace hotseat {
namespace {

#ifdef __AVX512F__

using Wide = __m512;
constexpr Size kWideLanes = 16;

INLINE __mmask16 lane_mask(Size count) { return (1u << max(min(count, kWideLanes), 0)) - 1; }
INLINE Wide splat_wide(float x) { return _mm512_set1_ps(x); }
INLINE Wide load_wide(const float* from) { return read<Wide>(from); }
INLINE Wide load_wide(const float* from, Size count) { return _mm512_maskz_loadu_ps(lane_mask(count), from); }
INLINE void store(float* to, Wide value) { _mm512_storeu_ps(to, value); }
INLINE void store(float* to, Wide value, Size count) { _mm512_mask_storeu_ps(to, lane_mask(count), value); }
INLINE Wide fma(Wide a, Wide b, Wide c) { return _mm512_fmadd_ps(a, b, c); }
INLINE void accumulate(Wide& sum, Wide a, Wide b) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }

#else

using Wide = Vec;
constexpr Size kWideLanes = kLanes;

INLINE Wide splat_wide(float x) { return splat(x); }
INLINE Wide load_wide(const float* from, Size count = kLanes) { return load(from, count); }

#endif

}  // namespace
}  // namespace hotseat

// The two routines in which a prompt spends most of its time, in AVX-512: the matmul of many rows by float, int16 or
// int8 weights, and the recurrence. Floats are summed in the same order as in AVX2, so the bits are the same.
#include "int16.h"
#include "int8.h"
#include "recurrent.h"
#include "tile.h"
#include "wide.h"

namespace hotseat {
namespace {

static_assert(kWideLanes == kPanel, "a step of a panel is one vector");

INLINE void accumulate_pairs(__m512i& sum, __m512i a, __m512i b) {
  __m512i copy = sum;
  asm("vpdpwssd %2, %1, %0" : "+v"(copy) : "v"(a), "v"(b));
  sum = copy;
}

// The intrinsics here have masks of all ones, since GCC 12 warns of uninitialized values in their plain forms.
INLINE Wide load_wide(const Fp16* step) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(step)); }
// Both halves of the vector get all 8 pairs. The first keeps each pair's low column, and the second its high one.
INLINE Wide load_wide(const Bf16* step) {
  using WideBits = uint32_t __attribute__((vector_size(64)));
  constexpr WideBits kShifts = {16, 16, 16, 16, 16, 16, 16, 16};
  return Wide(WideBits(_mm512_maskz_broadcast_i64x4(0xff, read<__m256i>(step))) << kShifts & 0xffff0000);
}

template <int R, int P>
INLINE void write_output(const Linear& op, Wide (&sums)[R][P], Size row, Size column) {
  UNROLL for (int p = 0; p < P; p++, column += kPanel) {
    const Size width = op.weight.out - column;
    UNROLL for (int r = 0; r < R; r++) {
      if (op.bias) sums[r][p] += load_wide(op.bias + column, width);
      store(op.out.data + (row + r) * op.out.stride + column, sums[r][p], width);
    }
  }
}

template <int R, int P, class T>
NOINLINE void multiply_wide(const Linear& op, const T* panels, Size row, Size column, Prefetch ahead) {
  const Size depth = op.weight.in, stride = op.x.stride;
  const float* x = op.x.data + row * stride;
  const char* next = static_cast<const char*>(ahead.next);
  Wide sums[R][P];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int p = 0; p < P; p++) sums[r][p] = Wide{};
  }
  for (Size k = 0; k < depth; k++, next += ahead.step) {
    __builtin_prefetch(next, 0, 2);
    Wide weights[P];
    UNROLL for (int p = 0; p < P; p++) weights[p] = load_wide(panels + (p * depth + k) * kPanel);
    UNROLL for (int r = 0; r < R; r++) {
      const Wide input = splat_wide(x[r * stride + k]);
      UNROLL for (int p = 0; p < P; p++) accumulate(sums[r][p], input, weights[p]);
    }
  }
  write_output(op, sums, row, column);
}

template <int R, int P>
NOINLINE void multiply_wide(const Linear& op, const Int8Group* panels, Size row, Size column, Prefetch ahead) {
  const Size groups = ceil_div(op.weight.in, kGroup), stride = groups * kGroup;
  const int16_t* x = op.quantized_x + row * stride;
  const char* next = static_cast<const char*>(ahead.next);
  Wide totals[R][P] = {};
  for (const Int8Group* group = panels; group < panels + groups; group++, x += kGroup) {
    __m512i sums[R][P];
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int p = 0; p < P; p++) sums[r][p] = __m512i{};
    }
    _Pragma("GCC unroll 1") for (Size step = 0; step < kGroup / 2; step++, next += ahead.step) {
      __builtin_prefetch(next, 0, 2);
      __m512i weights[P];
      UNROLL for (int p = 0; p < P; p++) {
        weights[p] = _mm512_cvtepi8_epi16(read<__m256i>(group[p * groups].steps[step]));
      }
      UNROLL for (int r = 0; r < R; r++) {
        const __m512i pair = _mm512_set1_epi32(read<int32_t>(x + r * stride + 2 * step));
        UNROLL for (int p = 0; p < P; p++) accumulate_pairs(sums[r][p], pair, weights[p]);
      }
    }
    UNROLL for (int p = 0; p < P; p++) {
      const Wide scales = load_wide(group[p * groups].scales);
      UNROLL for (int r = 0; r < R; r++) {
        totals[r][p] = fma(_mm512_maskz_cvtepi32_ps(0xffff, sums[r][p]), scales, totals[r][p]);
      }
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int p = 0; p < P; p++) totals[r][p] *= op.x_params[row + r].scale;
  }
  write_output(op, totals, row, column);
}

// Winograd's inner product has one multiplication in place of two: x*a + y*b = (x + b)*(y + a) - x*y - a*b. The term
// x*y belongs to a row and a*b to a column, so a sum starts from those. It wraps around on the way, and ends exact.
INLINE void accumulate_winograd(__m512i& sum, __m512i x, __m512i y, __m512i a, __m512i b) {
  __m512i copy = sum, first, second;
  asm("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpdpwssd %1, %2, %0"
      : "+v"(copy), "=&v"(first), "=&v"(second)
      : "v"(x), "v"(y), "v"(a), "v"(b));
  sum = copy;
}

// The first W of the P panels use Winograd's inner product. `column_terms` has their a*b for each span.
template <int R, int P, int W>
NOINLINE void multiply_int16(const Linear& op, const Int16Line* panels, const __m512i* column_terms, Size row,
                             Size column, Prefetch ahead) {
  const Size steps = int16_steps(op.weight.in), lines = 1 + steps, spans = ceil_div(op.weight.in, kInt16Span);
  const Size stride = quantized_width(op.weight.in);
  const int16_t* x = op.quantized_x + row * stride;
  const char* next = static_cast<const char*>(ahead.next);
  Wide totals[R][P] = {};
  for (Size span = 0, step = 0; span < spans; span++) {
    const QuantParams* params = op.x_params + row * spans + span;
    __m512i sums[R][P];
    UNROLL for (int r = 0; r < R; r++) {
      const __m512i start = _mm512_set1_epi32(-params[r * spans].sum);
      UNROLL for (int p = 0; p < P; p++) {
        sums[r][p] = p < W ? _mm512_sub_epi32(start, column_terms[span * W + p]) : __m512i{};
      }
    }
    for (const Size end = min(steps, step + kInt16Span / 2); step < end; step += 2, next += ahead.step) {
      __builtin_prefetch(next, 0, 2);
      __m512i a[P], b[P];
      UNROLL for (int p = 0; p < P; p++) {
        a[p] = read<__m512i>(panels + p * lines + 1 + step), b[p] = read<__m512i>(panels + p * lines + 2 + step);
      }
      UNROLL for (int r = 0; r < R; r++) {
        const __m512i first = _mm512_set1_epi32(read<int32_t>(x + r * stride + 2 * step));
        const __m512i second = _mm512_set1_epi32(read<int32_t>(x + r * stride + 2 * step + 2));
        UNROLL for (int p = 0; p < W; p++) accumulate_winograd(sums[r][p], first, second, a[p], b[p]);
        UNROLL for (int p = W; p < P; p++) {
          accumulate_pairs(sums[r][p], first, a[p]);
          accumulate_pairs(sums[r][p], second, b[p]);
        }
      }
    }
    UNROLL for (int r = 0; r < R; r++) {
      const Wide scale = splat_wide(params[r * spans].scale);
      UNROLL for (int p = 0; p < P; p++) {
        totals[r][p] = fma(_mm512_maskz_cvtepi32_ps(0xffff, sums[r][p]), scale, totals[r][p]);
      }
    }
  }
  UNROLL for (int p = 0; p < P; p++) {
    UNROLL for (int r = 0; r < R; r++) totals[r][p] *= load_wide(panels[p * lines].scales);
  }
  write_output(op, totals, row, column);
}

// The panels are reused from the CPU's cache by each tile of rows, which prefetches its share of the next panels in
// `steps` steps. Calls body(Count<R>, row, prefetch) for each tile.
template <class Body>
INLINE void for_wide_tiles(const Linear& op, const void* panels, Size rows, Size tile_rows, Size steps, Body body) {
  const Size bytes = kWidePanels * op.weight.panel_bytes, share = bytes / ceil_div(rows, tile_rows);
  const char* next = static_cast<const char*>(panels) + bytes;
  for_parts(rows, tile_rows, [&](Size row, Size count) {
    with_rows(count, [&](auto r) { body(r, row, Prefetch{next, ceil_div(share, steps)}); });
    next += share;
  });
}

template <class T>
void reuse_wide(const Linear& op, const T* weights, Size first_row, Size rows, Size first_panel) {
  const Size steps = op.weight.type == Type::int8 ? quantized_width(op.weight.in) / 2 : op.weight.in;
  const T* panels = weights + first_panel * op.weight.panel_bytes / sizeof(T);
  for_wide_tiles(op, panels, rows, kTileRows, steps, [&](auto r, Size row, Prefetch ahead) {
    multiply_wide<decltype(r)::value, kWidePanels>(op, panels, first_row + row, first_panel * kPanel, ahead);
  });
}

// Two steps of four panels take eight registers, which leaves room for the sums of five rows.
constexpr Size kInt16Rows = 5, kMaxWinogradSpans = 128;

template <int W>
void reuse_int16(const Linear& op, Size first_row, Size rows, Size first_panel) {
  const Size steps = int16_steps(op.weight.in), lines = 1 + steps;
  const Int16Line* panels = static_cast<const Int16Line*>(op.weight.data) + first_panel * lines;
  __m512i terms[kMaxWinogradSpans * W + 1];
  for (Size first = 0, index = 0; first < steps; first += kInt16Span / 2) {
    for (int p = 0; p < W; p++) {
      const Int16Line* line = panels + p * lines + 1;
      __m512i sum = {};
      for (Size step = first; step < min(steps, first + kInt16Span / 2); step += 2) {
        sum = _mm512_add_epi32(sum, _mm512_madd_epi16(read<__m512i>(line + step), read<__m512i>(line + step + 1)));
      }
      terms[index++] = sum;
    }
  }
  for_wide_tiles(op, panels, rows, kInt16Rows, steps / 2, [&](auto r, Size row, Prefetch ahead) {
    multiply_int16<decltype(r)::value, kWidePanels, W>(op, panels, terms, first_row + row, first_panel * kPanel, ahead);
  });
}

}  // namespace

void avx512_linear(const Linear& op, Size first_row, Size end_row, Size first_panel, Size end_panel) {
  if (end_panel - first_panel != kWidePanels || !suits_avx512(op.weight, end_row - first_row)) {
    return avx2_routines.linear(op, first_row, end_row, first_panel, end_panel);
  }
  if (op.weight.type == Type::int16) {
    // AMD's cores have adders that a matmul leaves idle. On Intel's, additions take the multipliers' ports.
    const bool suits_winograd = __builtin_cpu_is("amd") && op.weight.in <= kMaxWinogradSpans * kInt16Span;
    return (suits_winograd ? reuse_int16<2> : reuse_int16<0>)(op, first_row, end_row - first_row, first_panel);
  }
  auto multiply_by = [&](const auto* weights) { reuse_wide(op, weights, first_row, end_row - first_row, first_panel); };
  if (op.weight.type == Type::int8) return multiply_by(static_cast<const Int8Group*>(op.weight.data));
  with_type(op.weight.type, op.weight.data, multiply_by);
}

void avx512_recur(const Recurrence& op, const SequenceRows& rows, Size head, Size first_column, float* scratch) {
  recur(op, rows, head, first_column, scratch);
}

}  // namespace hotseat

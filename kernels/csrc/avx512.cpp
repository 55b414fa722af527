// The two routines in which a prompt spends most of its time, in AVX-512: the matmul of many rows by float or int8
// weights, and the recurrence. Each output is summed in the same order as in AVX2, so the bits are the same.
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

// The panels are reused from the CPU's cache by each tile of rows, which prefetches its share of the next panels.
template <class T>
void reuse_wide(const Linear& op, const T* weights, Size first_row, Size rows, Size first_panel) {
  const Size bytes = kWidePanels * op.weight.panel_bytes, tiles = ceil_div(rows, kTileRows);
  const Size steps = op.weight.type == Type::int8 ? quantized_width(op.weight.in) / 2 : op.weight.in;
  const T* panels = weights + first_panel * op.weight.panel_bytes / sizeof(T);
  const char* next = reinterpret_cast<const char*>(panels) + bytes;
  for_parts(rows, kTileRows, [&](Size row, Size count) {
    const Prefetch ahead = {next, ceil_div(bytes / tiles, steps)};
    with_rows(count, [&](auto r) {
      multiply_wide<decltype(r)::value, kWidePanels>(op, panels, first_row + row, first_panel * kPanel, ahead);
    });
    next += bytes / tiles;
  });
}

}  // namespace

void avx512_linear(const Linear& op, Size first_row, Size end_row, Size first_panel, Size end_panel) {
  if (end_panel - first_panel != kWidePanels || !suits_avx512(op.weight, end_row - first_row)) {
    return avx2_routines.linear(op, first_row, end_row, first_panel, end_panel);
  }
  auto multiply_by = [&](const auto* weights) { reuse_wide(op, weights, first_row, end_row - first_row, first_panel); };
  if (op.weight.type == Type::int8) return multiply_by(static_cast<const Int8Group*>(op.weight.data));
  with_type(op.weight.type, op.weight.data, multiply_by);
}

void avx512_recur(const Recurrence& op, const SequenceRows& rows, Size head, Size first_column, float* scratch) {
  recur(op, rows, head, first_column, scratch);
}

}  // namespace hotseat

// Matrices that a checkpoint had quantized: packing them, and multiplying by them.
//
// A panel is a run of spans. Each has one cache line of float32 scales, and then the values of its inputs. Spans are
// added up in order, whatever the tile. As in int8.h, integers are multiplied by 16-bit rows, but with a scale for
// each span: one huge activation then costs only its neighbours their digits.
#pragma once

#include "int8.h"
#include "tile.h"

namespace hotseat {
namespace {

// The values' types, by the byte. A line of Nibbles is 8 inputs: a 32-bit word for each column, with the even inputs
// in its low half. A line of Bytes or of Float8 is two steps of pairs, as in int8.h.
struct Nibbles {
  uint8_t bits;
};
struct Bytes {
  int8_t bits;
};

struct Float8 : Bytes {};

constexpr Size kLine = 64;
// A 4-bit span's zero takes the place of its scale's last bits, which a 16-bit scale does not use.
constexpr uint32_t kZeroBits = 31;

template <class T>
constexpr Size kLineInputs = 4;
template <>
constexpr Size kLineInputs<Nibbles> = 8;

// Each puts one column's inputs in a line, and says whether they are all numbers.
INLINE bool put_line(Nibbles* line, Size column, const uint8_t* from) {
  uint32_t word = 0;
  UNROLL for (int k = 0; k < 8; k++) word |= uint32_t(from[k] & 15) << (k % 2 * 16 + k / 2 * 4);
  std::memcpy(line + 4 * column, &word, sizeof word);
  return true;
}
INLINE bool put_line(Bytes* line, Size column, const uint8_t* from) {
  UNROLL for (int step = 0; step < 2; step++) std::memcpy(line + 2 * (step * kPanel + column), from + 2 * step, 2);
  return true;
}
INLINE bool put_line(Float8* line, Size column, const uint8_t* from) {
  put_line(static_cast<Bytes*>(line), column, from);
  // Only NaN has all of its low seven bits set.
  return !(((read<uint32_t>(from) & 0x7f7f7f7f) + 0x01010101) & 0x80808080);
}

template <class T>
void pack_spans(T* to, const Matrix& packed, const Quantized& source, Size panel) {
  constexpr Size kInputs = kLineInputs<T>;
  const Size columns = min(kPanel, packed.out - panel * kPanel), groups = ceil_div(packed.in, source.group);
  std::memset(to, 0, packed.panel_bytes);
  for (Size first = 0; first < packed.in; first += packed.span, to += kLine + packed.span / kInputs * kLine) {
    const Size depth = min(packed.span, packed.in - first);
    for (Size column = 0; column < columns; column++) {
      const Size row = panel * kPanel + column, group = row * groups + first / source.group;
      const uint8_t* from = source.values + row * packed.in + first;
      bool numbers = true;
      Size k = 0;
      for (; k + kInputs <= depth; k += kInputs) numbers &= put_line(to + (1 + k / kInputs) * kLine, column, from + k);
      if (k < depth) {
        uint8_t tail[kInputs] = {};
        std::memcpy(tail, from + k, depth - k);
        numbers &= put_line(to + (1 + k / kInputs) * kLine, column, tail);
      }
      // `widen` does not know NaN, so the scale stands in for it.
      float scale = numbers ? source.scales[group] : __builtin_nanf("");
      uint32_t bits = read<uint32_t>(&scale);
      if (source.zeros) bits = (bits & ~kZeroBits) | (source.zeros[group] & kZeroBits);
      std::memcpy(to + 4 * column, &bits, sizeof bits);
    }
  }
}

// Calls `body` with the data as a pointer to its type.
template <class Body>
INLINE void with_quantized(const Matrix& matrix, Body body) {
  switch (matrix.type) {
    case Type::nibbles: return body(static_cast<Nibbles*>(matrix.data));
    case Type::bytes: return body(static_cast<Bytes*>(matrix.data));
    default: return body(static_cast<Float8*>(matrix.data));
  }
}

void pack_quantized(const Matrix& packed, const Quantized& source, Size panel) {
  with_quantized(packed, [&](auto* data) { pack_spans(data + panel * packed.panel_bytes, packed, source, panel); });
}

// Rounds the row `row` of x, which is in the matrix's order, for integer weights.
void round_row(const Linear& op, Size row, const float* x) {
  const Size in = op.weight.in, span = op.weight.span;
  if (op.weight.type == Type::int8) {
    op.rounding[row].scale = quantize(x, in, op.whole + row * whole_width(in));
    return;
  }
  for (Size i = 0, first = 0, spans = ceil_div(in, span); i < spans; i++, first += span) {
    const Size depth = min(span, in - first);
    int16_t* whole = op.whole + row * whole_width(in) + first;
    Rounding rounding = {quantize(x + first, depth, whole), 0};
    for (Size k = 0; k < depth; k++) rounding.sum += whole[k];
    op.rounding[row * spans + i] = rounding;
  }
}

// The same pointer, but the compiler will read through it again rather than keep what it read or wrote in registers.
template <class T>
INLINE const T* afresh(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

constexpr Ints kLowNibbles = {0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f};

// The pairs of weights that are a line's step `step`.
template <int R>
INLINE void load_step(const Bytes* line, int step, Ints& low, Ints& high) {
  low = load_pairs(&line[2 * step * kPanel].bits);
  high = load_pairs(&line[2 * (step * kPanel + kLanes)].bits);
}
template <int R>
INLINE void load_step(const Nibbles* line, int step, Ints& low, Ints& high) {
  using Shorts = uint16_t __attribute__((vector_size(32)));
  // With many rows, the sums need the registers.
  auto again = [](auto* pointer) { return R > 4 ? afresh(pointer) : pointer; };
  line = again(line);
  low = Ints(read<Shorts>(line) >> 4 * step);
  high = Ints(read<Shorts>(line + kLine / 2) >> 4 * step);
  if (step == 3) return;
  low &= *again(&kLowNibbles);
  high &= *again(&kLowNibbles);
}

template <int R, int P, class T>
INLINE void multiply_integers(const Linear& op, const T* line, Size row, Size column, Lookahead ahead) {
  constexpr Size kInputs = kLineInputs<T>;
  constexpr bool kHasZeros = kInputs == kLineInputs<Nibbles>;
  const Size in = op.weight.in, span = op.weight.span, spans = ceil_div(in, span);
  const Size stride = whole_width(in), apart = op.weight.panel_bytes;
  const int16_t* x = op.whole + row * stride;
  const Rounding* rounding = op.rounding + row * spans;
  const char* next = static_cast<const char*>(ahead.next);
  auto fetch = [&] {
    UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(next + p * apart, 0, 2);
    next += ahead.step;
  };
  Tile<R, P> tile;
  for (Size first = 0; first < in; first += span, rounding++) {
    const T* scales = line;
    fetch();
    line += kLine;
    Ints sums[R][2 * P];
    UNROLL for (int v = 0; v < 2 * P; v++) {
      Ints zeros = kHasZeros ? -Ints(read<Bits>(scales + v / 2 * apart + v % 2 * sizeof(Vec)) & kZeroBits) : Ints{};
      UNROLL for (int r = 0; r < R; r++) sums[r][v] = zeros * rounding[r * spans].sum;
    }
    const int16_t* end = x + min(span, in - first);
    _Pragma("GCC unroll 1") do {
      fetch();
      UNROLL for (int step = 0; step < kInputs / 2; step++) {
        UNROLL for (int p = 0; p < P; p++) {
          Ints low, high;
          load_step<R>(line + p * apart, step, low, high);
          UNROLL for (int r = 0; r < R; r++) {
            Ints pair = Ints{} + read<int32_t>(x + r * stride + 2 * step);
            accumulate_pairs(sums[r][2 * p], pair, low);
            accumulate_pairs(sums[r][2 * p + 1], pair, high);
          }
        }
      }
      x += kInputs, line += kLine;
    } while (x < end);
    UNROLL for (int v = 0; v < 2 * P; v++) {
      Vec scale = Vec(read<Bits>(scales + v / 2 * apart + v % 2 * sizeof(Vec)) & (kHasZeros ? ~kZeroBits : ~0u));
      UNROLL for (int r = 0; r < R; r++) {
        Vec sum = __builtin_convertvector(sums[r][v], Vec);
        tile.sums[r][v] = fma(sum, scale * rounding[r * spans].scale, tile.sums[r][v]);
      }
    }
  }
  write_output(op, tile, row, column);
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Nibbles* panels, Size row, Size column, Lookahead ahead) {
  multiply_integers<R, P>(op, panels, row, column, ahead);
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Bytes* panels, Size row, Size column, Lookahead ahead) {
  multiply_integers<R, P>(op, panels, row, column, ahead);
}

// Shifted into place, a float8's bits read as a float16 that is this much too small, subnormals included.
constexpr float kWidened = 256.f;

// Steps of float16 from a span's lines. Converting from memory is several times as fast as from registers.
INLINE void widen(const Float8* lines, Size depth, Half* to) {
  using Shorts = int16_t __attribute__((vector_size(32)));
  _Pragma("GCC unroll 2") for (Size k = 0; k < depth; k += 2) {
    Shorts pairs = read<Shorts>(lines + k * kPanel);
    Bits even = Bits(pairs << 8 >> 1) & 0xbf80bf80, odd = Bits(pairs >> 1) & 0xbf80bf80;
    std::memcpy(to + k * kPanel, &even, sizeof even);
    std::memcpy(to + (k + 1) * kPanel, &odd, sizeof odd);
  }
}

// Adds a span's sums, times its scales, to the totals.
template <int R, int P>
INLINE void add_span(const Tile<R, P>& span, const Float8* scales, Size apart, Vec (*totals)[2 * P]) {
  UNROLL for (int v = 0; v < 2 * P; v++) {
    Vec scale = read<Vec>(scales + v / 2 * apart + v % 2 * sizeof(Vec)) * kWidened;
    UNROLL for (int r = 0; r < R; r++) totals[r][v] = fma(span.sums[r][v], scale, totals[r][v]);
  }
}

// One tile widens a line at a time, so that waiting for memory overlaps with arithmetic.
template <int R, int P>
NOINLINE void multiply(const Linear& op, const Float8* line, Size row, Size column, Lookahead ahead) {
  constexpr Size kInputs = kLineInputs<Float8>;
  const Size in = op.weight.in, apart = op.weight.panel_bytes;
  const float* x[R];
  UNROLL for (int r = 0; r < R; r++) x[r] = op.x.data + (row + r) * op.x.stride;
  const Size distance = static_cast<const Float8*>(ahead.next) - line;
  auto fetch = [&] {
    UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(line + p * apart + distance, 0, 2);
  };
  alignas(kLine) Half steps[P][kInputs * kPanel];
  auto widen_line = [&] {
    fetch();
    UNROLL for (int p = 0; p < P; p++) widen(line + p * apart, kInputs, steps[p]);
    line += kLine;
  };
  Tile<R, P> tile;
  for (Size k = 0; k < in;) {
    const Float8* scales = line;
    fetch();
    line += kLine;
    const Size end = min(k + op.weight.span, in);
    Tile<R, P> span;
    _Pragma("GCC unroll 1") for (; k + kInputs <= end; k += kInputs) {
      widen_line();
      const Half* widened = afresh(steps[0]);
      UNROLL for (Size i = 0; i < kInputs; i++) span.step(x, k + i, widened + i * kPanel, kInputs * kPanel);
    }
    if (k < end) widen_line();
    for (; k < end; k++) span.step(x, k, steps[0] + k % kInputs * kPanel, kInputs * kPanel);
    add_span(span, scales, apart, tile.sums);
  }
  write_output(op, tile, row, column);
}

template <int R>
NOINLINE void add_widened(Rows rows, const Half* steps, Size depth, const Float8* scales, Vec (*totals)[2],
                          Lookahead ahead) {
  const float* x[R];
  UNROLL for (int r = 0; r < R; r++) x[r] = rows.data + r * rows.stride;
  Tile<R, 1> span;
  span.add(x, 0, steps, 0, depth, ahead);
  add_span(span, scales, 0, totals);
}

// Several tiles share each widened span, and fetch the next panel meanwhile.
void reuse_panels(const Linear& op, const Float8* weights, Size first_row, Size rows, Size first_panel,
                  Size end_panel) {
  constexpr Size kMostTiles = 8;
  const Size in = op.weight.in, span = op.weight.span, apart = op.weight.panel_bytes;
  alignas(kLine) Half steps[kMostSpan * kPanel];
  for (Size panel = first_panel; panel < end_panel; panel++) {
    for_parts(rows, kMostTiles * kTileRows, [&](Size start, Size some) {
      const Size row = first_row + start, tiles = ceil_div(some, kTileRows);
      Vec totals[kMostTiles * kTileRows][2] = {};
      const Float8* line = weights + panel * apart;
      for (Size first = 0; first < in; first += span, line += kLine + span * kPanel) {
        const Size depth = min(span, in - first);
        widen(line + kLine, depth, steps);
        Lookahead ahead = {line + apart, ceil_div(kLine + span * kPanel, tiles * span / 2)};
        for_parts(some, kTileRows, [&](Size i, Size count) {
          Rows x = {op.x.data + (row + i) * op.x.stride + first, op.x.stride};
          with_rows(count, [&](auto r) { add_widened<decltype(r)::value>(x, steps, depth, line, totals + i, ahead); });
          ahead.next = static_cast<const char*>(ahead.next) + ahead.step * span / 2;
        });
      }
      for (Size i = 0; i < some; i++) {
        Tile<1, 1> tile;
        std::memcpy(tile.sums, totals[i], sizeof tile.sums);
        write_output(op, tile, row + i, panel * kPanel);
      }
    });
  }
}

}  // namespace
}  // namespace hotseat

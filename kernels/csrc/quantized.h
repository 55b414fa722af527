// Packing and multiplying the matrices of quantized checkpoints: int4, int8 and FP8.
//
// A panel is a run of spans. Each has one cache line of float32 scales, and then the values of its inputs. Spans are
// added up in order, whatever the tile's shape. As in int8.h, integer weights are multiplied by int16 activations.
// Here those have a scale for each span, so an outlier costs precision only within its own span.
#pragma once

#include "int16.h"
#include "tile.h"

namespace hotseat {
namespace {

// Each type is one byte of packed weights. A cache line of Int4 holds 8 inputs: a 32-bit word for each column, with
// the even inputs in its low half. A line of Int8 or Fp8 holds 4 inputs, as two steps in the layout of int8.h.
struct Int4 {
  uint8_t bits;
};
struct Int8 {
  int8_t bits;
};

struct OffsetInt8 : Int8 {};
struct Fp8 : Int8 {};

constexpr Size kLine = 64;

// A span's zero point, less the lowest that there is, is kept in these low bits of its float32 scale, which a 16-bit
// scale leaves unused.
template <class T>
constexpr uint32_t kZeroBits = 0;
template <>
constexpr uint32_t kZeroBits<Int4> = 31;
template <>
constexpr uint32_t kZeroBits<OffsetInt8> = 511;
template <class T>
constexpr int32_t kMinZero = 0;
template <>
constexpr int32_t kMinZero<OffsetInt8> = -128;

template <class T>
constexpr Size kLineInputs = 4;
template <>
constexpr Size kLineInputs<Int4> = 8;

// put_line stores one column's weights in a cache line, and returns false if any of them is NaN.
INLINE bool put_line(Int4* line, Size column, const uint8_t* from) {
  uint32_t word = 0;
  UNROLL for (int k = 0; k < 8; k++) word |= uint32_t(from[k] & 15) << (k % 2 * 16 + k / 2 * 4);
  std::memcpy(line + 4 * column, &word, sizeof word);
  return true;
}
INLINE bool put_line(Int8* line, Size column, const uint8_t* from) {
  UNROLL for (int step = 0; step < 2; step++) std::memcpy(line + 2 * (step * kPanel + column), from + 2 * step, 2);
  return true;
}
INLINE bool put_line(Fp8* line, Size column, const uint8_t* from) {
  put_line(static_cast<Int8*>(line), column, from);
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
      bool no_nan = true;
      Size k = 0;
      for (; k + kInputs <= depth; k += kInputs) no_nan &= put_line(to + (1 + k / kInputs) * kLine, column, from + k);
      if (k < depth) {
        uint8_t tail[kInputs] = {};
        std::memcpy(tail, from + k, depth - k);
        no_nan &= put_line(to + (1 + k / kInputs) * kLine, column, tail);
      }
      float scale = static_cast<const float*>(source.scales)[group];
      // `widen` would turn a NaN weight into a number, and rounding would do so to some NaN scales.
      if (!no_nan || scale != scale) scale = __builtin_nanf("");
      uint32_t bits = (read<uint32_t>(&scale) + kZeroBits<T> / 2) & ~kZeroBits<T>;
      if (source.zeros) bits |= (source.zeros[group] - kMinZero<T>) & kZeroBits<T>;
      std::memcpy(to + 4 * column, &bits, sizeof bits);
    }
  }
}

// Calls `body` with the data as a pointer to its type.
template <class Body>
INLINE void with_quantized(const Matrix& matrix, Body body) {
  switch (matrix.type) {
    case Type::nibbles: return body(static_cast<Int4*>(matrix.data));
    case Type::bytes: return body(static_cast<Int8*>(matrix.data));
    case Type::offset_bytes: return body(static_cast<OffsetInt8*>(matrix.data));
    default: return body(static_cast<Fp8*>(matrix.data));
  }
}

// Quantizes one row of activations for integer weights. x is already in the matrix's order of columns.
void quantize_row(const Linear& op, Size row, const float* x) {
  const Size in = op.weight.in, span = op.weight.span;
  if (op.weight.type == Type::int16) return quantize_spans(op, row, x);
  if (op.weight.type == Type::int8) {
    op.x_params[row].scale = quantize(x, in, op.quantized_x + row * quantized_width(in));
    return;
  }
  for (Size i = 0, first = 0, spans = ceil_div(in, span); i < spans; i++, first += span) {
    const Size depth = min(span, in - first);
    int16_t* to = op.quantized_x + row * quantized_width(in) + first;
    QuantParams params = {quantize(x + first, depth, to), 0};
    for (Size k = 0; k < depth; k++) params.sum += to[k];
    op.x_params[row * spans + i] = params;
  }
}

// Returns the same pointer, but makes the compiler read through it again instead of keeping the data in registers.
template <class T>
INLINE const T* reload(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

constexpr Ints kLowNibbles = {0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f, 0xf000f};

// Loads the pairs of weights in one step of a line.
template <int R>
INLINE void load_step(const Int8* line, int step, Ints& low, Ints& high) {
  low = load_pairs(&line[2 * step * kPanel].bits);
  high = load_pairs(&line[2 * (step * kPanel + kLanes)].bits);
}
template <int R>
INLINE void load_step(const Int4* line, int step, Ints& low, Ints& high) {
  using Shorts = uint16_t __attribute__((vector_size(32)));
  // With many rows the sums need every register, so the weights and the mask are read from memory each time.
  auto reloaded = [](auto* pointer) { return R > 4 ? reload(pointer) : pointer; };
  line = reloaded(line);
  low = Ints(read<Shorts>(line) >> 4 * step);
  high = Ints(read<Shorts>(line + kLine / 2) >> 4 * step);
  if (step == 3) return;
  low &= *reloaded(&kLowNibbles);
  high &= *reloaded(&kLowNibbles);
}

// Adds the products of one line in each of P panels with R rows of activations, which lie `stride` apart.
template <int R, int P, class T>
INLINE void add_line(Ints (&sums)[R][2 * P], const T* line, Size panel_bytes, const int16_t* x, Size stride) {
  UNROLL for (int step = 0; step < kLineInputs<T> / 2; step++) {
    UNROLL for (int p = 0; p < P; p++) {
      Ints low, high;
      load_step<R>(line + p * panel_bytes, step, low, high);
      UNROLL for (int r = 0; r < R; r++) {
        Ints pair = Ints{} + read<int32_t>(x + r * stride + 2 * step);
        accumulate_pairs(sums[r][2 * p], pair, low);
        accumulate_pairs(sums[r][2 * p + 1], pair, high);
      }
    }
  }
}

template <int R, int P, class T>
INLINE void multiply_integers(const Linear& op, const T* line, Size row, Size column, Prefetch ahead) {
  const Size in = op.weight.in, span = op.weight.span, spans = ceil_div(in, span);
  const Size stride = quantized_width(in), panel_bytes = op.weight.panel_bytes;
  const int16_t* x = op.quantized_x + row * stride;
  const QuantParams* x_params = op.x_params + row * spans;
  const char* next = static_cast<const char*>(ahead.next);
  auto fetch = [&] {
    UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(next + p * panel_bytes, 0, 2);
    next += ahead.step;
  };
  Tile<R, P> tile;
  for (Size first = 0; first < in; first += span, x_params++) {
    auto scale_bits = [&, scales = line](int v) {
      return read<Bits>(scales + v / 2 * panel_bytes + v % 2 * sizeof(Vec));
    };
    fetch();
    line += kLine;
    Ints sums[R][2 * P];
    UNROLL for (int v = 0; v < 2 * P; v++) {
      Ints zeros = -kMinZero<T> - Ints(scale_bits(v) & kZeroBits<T>);
      UNROLL for (int r = 0; r < R; r++) sums[r][v] = zeros * x_params[r * spans].sum;
    }
    const int16_t* end = x + min(span, in - first);
    _Pragma("GCC unroll 1") do {
      fetch();
      add_line<R, P>(sums, line, panel_bytes, x, stride);
      x += kLineInputs<T>, line += kLine;
    } while (x < end);
    UNROLL for (int v = 0; v < 2 * P; v++) {
      Vec scale = Vec(scale_bits(v) & ~kZeroBits<T>);
      UNROLL for (int r = 0; r < R; r++) {
        Vec sum = __builtin_convertvector(sums[r][v], Vec);
        tile.sums[r][v] = fma(sum, scale * x_params[r * spans].scale, tile.sums[r][v]);
      }
    }
  }
  write_output(op, tile, row, column);
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Int4* panels, Size row, Size column, Prefetch ahead) {
  multiply_integers<R, P>(op, panels, row, column, ahead);
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const Int8* panels, Size row, Size column, Prefetch ahead) {
  multiply_integers<R, P>(op, panels, row, column, ahead);
}

template <int R, int P>
NOINLINE void multiply(const Linear& op, const OffsetInt8* panels, Size row, Size column, Prefetch ahead) {
  multiply_integers<R, P>(op, panels, row, column, ahead);
}

// Shifted into place, a float8's bits read as a float16 that is this much too small, subnormals included.
constexpr float kFp8ToFp16 = 256.f;

// Writes FP8 lines as float16 steps. Converting those to float32 is several times faster from memory than in registers.
INLINE void widen(const Fp8* lines, Size depth, Fp16* to) {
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
INLINE void add_span(const Tile<R, P>& span, const Fp8* scales, Size panel_bytes, Vec (*totals)[2 * P]) {
  UNROLL for (int v = 0; v < 2 * P; v++) {
    Vec scale = read<Vec>(scales + v / 2 * panel_bytes + v % 2 * sizeof(Vec)) * kFp8ToFp16;
    UNROLL for (int r = 0; r < R; r++) totals[r][v] = fma(span.sums[r][v], scale, totals[r][v]);
  }
}

// A single tile of rows widens one line at a time, so that waiting for memory overlaps with arithmetic.
template <int R, int P>
NOINLINE void multiply(const Linear& op, const Fp8* line, Size row, Size column, Prefetch ahead) {
  constexpr Size kInputs = kLineInputs<Fp8>;
  const Size in = op.weight.in, panel_bytes = op.weight.panel_bytes;
  const float* x[R];
  UNROLL for (int r = 0; r < R; r++) x[r] = op.x.data + (row + r) * op.x.stride;
  const Size distance = static_cast<const Fp8*>(ahead.next) - line;
  auto fetch = [&] {
    UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(line + p * panel_bytes + distance, 0, 2);
  };
  alignas(kLine) Fp16 steps[P][kInputs * kPanel];
  auto widen_line = [&] {
    fetch();
    UNROLL for (int p = 0; p < P; p++) widen(line + p * panel_bytes, kInputs, steps[p]);
    line += kLine;
  };
  Tile<R, P> tile;
  for (Size k = 0; k < in;) {
    const Fp8* scales = line;
    fetch();
    line += kLine;
    const Size end = min(k + op.weight.span, in);
    Tile<R, P> span;
    _Pragma("GCC unroll 1") for (; k + kInputs <= end; k += kInputs) {
      widen_line();
      const Fp16* widened = reload(steps[0]);
      UNROLL for (Size i = 0; i < kInputs; i++) span.step(x, k + i, widened + i * kPanel, kInputs * kPanel);
    }
    if (k < end) widen_line();
    for (; k < end; k++) span.step(x, k, steps[0] + k % kInputs * kPanel, kInputs * kPanel);
    add_span(span, scales, panel_bytes, tile.sums);
  }
  write_output(op, tile, row, column);
}

template <int R>
NOINLINE void add_widened(Rows rows, const Fp16* steps, Size depth, const Fp8* scales, Vec (*totals)[2],
                          Prefetch ahead) {
  const float* x[R];
  UNROLL for (int r = 0; r < R; r++) x[r] = rows.data + r * rows.stride;
  Tile<R, 1> span;
  span.add(x, 0, steps, 0, depth, ahead);
  add_span(span, scales, 0, totals);
}

// Several tiles of rows share each widened span, and prefetch the next panel meanwhile.
void reuse_panels(const Linear& op, const Fp8* weights, Size first_row, Size rows, Size first_panel,
                  Size end_panel) {
  constexpr Size kMaxTiles = 8;
  const Size in = op.weight.in, span = op.weight.span, panel_bytes = op.weight.panel_bytes;
  alignas(kLine) Fp16 steps[kMaxSpan * kPanel];
  for (Size panel = first_panel; panel < end_panel; panel++) {
    for_parts(rows, kMaxTiles * kTileRows, [&](Size start, Size batch) {
      const Size row = first_row + start, tiles = ceil_div(batch, kTileRows);
      Vec totals[kMaxTiles * kTileRows][2] = {};
      const Fp8* line = weights + panel * panel_bytes;
      for (Size first = 0; first < in; first += span, line += kLine + span * kPanel) {
        const Size depth = min(span, in - first);
        widen(line + kLine, depth, steps);
        Prefetch ahead = {line + panel_bytes, ceil_div(kLine + span * kPanel, tiles * span / 2)};
        for_parts(batch, kTileRows, [&](Size i, Size count) {
          Rows x = {op.x.data + (row + i) * op.x.stride + first, op.x.stride};
          with_rows(count, [&](auto r) { add_widened<decltype(r)::value>(x, steps, depth, line, totals + i, ahead); });
          ahead.next = static_cast<const char*>(ahead.next) + ahead.step * span / 2;
        });
      }
      for (Size i = 0; i < batch; i++) {
        Tile<1, 1> tile;
        std::memcpy(tile.sums, totals[i], sizeof tile.sums);
        write_output(op, tile, row + i, panel * kPanel);
      }
    });
  }
}

}  // namespace
}  // namespace hotseat

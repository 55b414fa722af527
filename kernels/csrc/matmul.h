// Packing weights into panels, and multiplying by them.
#pragma once

#include "fp4.h"
#include "int16.h"
#include "int8.h"
#include "quantized.h"
#include "tile.h"

namespace hotseat {
namespace {

template <class T>
void pack_panel(T* to, const T* from, Size columns, Size depth) {
  if (columns < kPanel) std::memset(to, 0, depth * kPanel * sizeof(T));
  // The writes are strided, so the depth is cut into blocks that stay in the L1 cache.
  for (Size start = 0; start < depth; start += 256) {
    Size end = min(start + 256, depth);
    for (Size column = 0; column < columns; column++) {
      T* place = to + place_in_step(to, column);
      for (Size k = start; k < end; k++) place[k * kPanel] = from[column * depth + k];
    }
  }
}

void pack(const Matrix& packed, const void* source, Size panel) {
  const Size first = panel * kPanel * packed.in, columns = min(kPanel, packed.out - panel * kPanel);
  if (packed.type == Type::int16) {
    auto* lines = static_cast<Int16Line*>(packed.data) + panel * packed.panel_bytes / sizeof(Int16Line);
    return pack_int16(lines, static_cast<const Bf16*>(source) + first, columns, packed.in);
  }
  with_type(packed.type, packed.data, [&](auto* data) {
    auto* from = static_cast<decltype(data)>(const_cast<void*>(source));
    pack_panel(data + first, from + first, columns, packed.in);
  });
}

void pack_quantized(const Matrix& packed, const Quantized& source, Size panel) {
  const Size offset = panel * packed.panel_bytes;
  if (is_fp4(packed.type)) return pack_fp4(static_cast<Fp4*>(packed.data) + offset, packed, source, panel);
  with_quantized(packed, [&](auto* data) { pack_spans(data + offset, packed, source, panel); });
}

void embed(const Matrix& weight, Size id, float* out) {
  if (weight.type == Type::int16) return embed_row(static_cast<const Int16Line*>(weight.data), weight.in, id, out);
  if (weight.type == Type::int8) return embed_row(static_cast<const Int8Group*>(weight.data), weight.in, id, out);
  with_type(weight.type, weight.data, [&](auto* data) {
    auto* panel = data + id / kPanel * kPanel * weight.in;
    for (Size k = 0; k < weight.in; k++) {
      Vec halves[2];
      load_step(panel + k * kPanel, halves[0], halves[1]);
      out[k] = halves[id % kPanel / kLanes][id % kLanes];
    }
  });
}

template <int R, int P, class T>
NOINLINE void multiply(const Linear& op, const T* panels, Size row, Size column, Prefetch ahead) {
  const float* x[R];
  UNROLL for (int r = 0; r < R; r++) x[r] = op.x.data + (row + r) * op.x.stride;
  Tile<R, P> tile;
  tile.add(x, 0, panels, op.weight.in * kPanel, op.weight.in, ahead);
  write_output(op, tile, row, column);
}

// The bytes of a panel that a tile reads between two prefetches.
template <class T>
constexpr Size kPrefetchStep = kTwoSteps<T>;
template <>
constexpr Size kPrefetchStep<Int16Line> = kLine;
template <>
constexpr Size kPrefetchStep<Int8Group> = sizeof(Int8Group) / (kGroup / 4);
template <>
constexpr Size kPrefetchStep<Int4> = kLine;
template <>
constexpr Size kPrefetchStep<Int8> = kLine;
template <>
constexpr Size kPrefetchStep<OffsetInt8> = kLine;
template <>
constexpr Size kPrefetchStep<Fp4> = kLine;

// With one tile of rows, each weight is read once and memory bandwidth is the limit, so this prefetches just ahead.
template <int R, class T>
void stream_panels(const Linear& op, const T* weights, Size row, Size first_panel, Size end_panel) {
  constexpr Size kBytesAhead = 2048, kMaxBytesAhead = 160 << 10;
  const Size size = op.weight.panel_bytes / sizeof(T);
  for_panels<R>(first_panel, end_panel, [&](auto panels, Size panel) {
    constexpr int P = decltype(panels)::value;
    const T* from = weights + panel * size;
    // Each of the P panels is a memory stream that starts cold. Quantized panels are short, so the next P are fetched.
    const Size bytes = P * op.weight.panel_bytes;
    const bool short_streams = P > 1 && has_spans(op.weight.type) && bytes <= kMaxBytesAhead;
    const char* next = reinterpret_cast<const char*>(from) + (short_streams ? bytes : kBytesAhead / P);
    multiply<R, P>(op, from, row, panel * kPanel, {next, kPrefetchStep<T>});
  });
}

// With several tiles of rows, a panel is reused from the CPU's cache. Each tile prefetches part of the next panel.
template <class T>
void reuse_panels(const Linear& op, const T* weights, Size first_row, Size rows, Size first_panel, Size end_panel) {
  const Size size = op.weight.panel_bytes / sizeof(T);
  Size tiles = ceil_div(rows, kTileRows);
  Size step = ceil_div(kPrefetchStep<T>, tiles), share = op.weight.panel_bytes / tiles;
  for (Size panel = first_panel; panel < end_panel; panel++) {
    const T* from = weights + panel * size;
    const char* next = reinterpret_cast<const char*>(from + size);
    for_parts(rows, kTileRows, [&](Size row, Size count) {
      with_rows(count, [&](auto r) {
        multiply<decltype(r)::value, 1>(op, from, first_row + row, panel * kPanel, {next, step});
      });
      next += share;
    });
  }
}

void linear(const Linear& op, Size first_row, Size end_row, Size first_panel, Size end_panel) {
  auto multiply_by = [&](const auto* weights) {
    Size rows = end_row - first_row;
    if (rows > kTileRows) return reuse_panels(op, weights, first_row, rows, first_panel, end_panel);
    with_rows(rows, [&](auto r) { stream_panels<decltype(r)::value>(op, weights, first_row, first_panel, end_panel); });
  };
  if (op.weight.type == Type::int16) return multiply_by(static_cast<const Int16Line*>(op.weight.data));
  if (op.weight.type == Type::int8) return multiply_by(static_cast<const Int8Group*>(op.weight.data));
  if (is_fp4(op.weight.type)) return multiply_by(static_cast<const Fp4*>(op.weight.data));
  if (has_spans(op.weight.type)) return with_quantized(op.weight, multiply_by);
  with_type(op.weight.type, op.weight.data, multiply_by);
}

}  // namespace
}  // namespace hotseat

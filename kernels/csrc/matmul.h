// Packing weights into panels, and multiplying by them.
#pragma once

#include "tile.h"

namespace hotseat {
namespace {

template <class T>
void pack_panel(T* to, const T* from, Size columns, Size depth) {
  if (columns < kPanel) std::memset(to, 0, depth * kPanel * sizeof(T));
  // In stretches that stay in the first-level cache, since the writes are strided.
  for (Size start = 0; start < depth; start += 256) {
    Size end = min(start + 256, depth);
    for (Size column = 0; column < columns; column++) {
      T* place = to + place_in_step(to, column);
      for (Size k = start; k < end; k++) place[k * kPanel] = from[column * depth + k];
    }
  }
}

void pack(const Matrix& packed, const void* source, Size panel) {
  with_type(packed.type, packed.data, [&](auto* data) {
    Size first = panel * kPanel * packed.in;
    auto* from = static_cast<decltype(data)>(const_cast<void*>(source));
    pack_panel(data + first, from + first, min(kPanel, packed.out - panel * kPanel), packed.in);
  });
}

void embed(const Matrix& weight, Size id, float* out) {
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
__attribute__((noinline)) void multiply(const Linear& op, const T* panels, Size row, Size column, Lookahead ahead) {
  const float* x[R];
  float* out[R];
  UNROLL for (int r = 0; r < R; r++) {
    x[r] = op.x.data + (row + r) * op.x.stride;
    out[r] = op.out.data + (row + r) * op.out.stride;
  }
  Size width = min(P * kPanel, op.weight.out - column);
  Tile<R, P> tile;
  tile.add(x, 0, panels, op.weight.in * kPanel, op.weight.in, ahead);
  tile.write(out, column, width);
  if (!op.bias) return;
  for (int r = 0; r < R; r++) {
    for (Size i = column; i < column + width; i++) out[r][i] += op.bias[i];
  }
}

// One tile of rows reads each weight once, so memory sets the pace: stream the panels, fetching a little ahead.
template <int R, class T>
void stream_panels(const Linear& op, const T* weights, Size row, Size first_panel, Size end_panel) {
  for_panels<R>(first_panel, end_panel, [&](auto panels, Size panel) {
    const T* from = weights + panel * kPanel * op.weight.in;
    Lookahead ahead = {from + 64 * kPanel, kTwoSteps<T>};
    multiply<R, decltype(panels)::value>(op, from, row, panel * kPanel, ahead);
  });
}

// Several tiles reuse a panel from the cache. Each fetches its share of the next panel meanwhile.
template <class T>
void reuse_panels(const Linear& op, const T* weights, Size first_row, Size rows, Size first_panel, Size end_panel) {
  Size tiles = ceil_div(rows, kTileRows), panel_size = kPanel * op.weight.in;
  Size step = ceil_div(kTwoSteps<T>, tiles), share = panel_size / tiles;
  Size least = rows / tiles, longer = rows % tiles;  // 16 rows go as 6 + 5 + 5
  for (Size panel = first_panel; panel < end_panel; panel++) {
    const T* from = weights + panel * panel_size;
    for (Size tile = 0, row = first_row; tile < tiles; tile++) {
      Size count = least + (tile < longer);
      with_rows(count, [&](auto r) {
        multiply<decltype(r)::value, 1>(op, from, row, panel * kPanel, {from + panel_size + tile * share, step});
      });
      row += count;
    }
  }
}

void linear(const Linear& op, Size first_row, Size end_row, Size first_panel, Size end_panel) {
  with_type(op.weight.type, op.weight.data, [&](auto* weights) {
    Size rows = end_row - first_row;
    if (rows > kTileRows) return reuse_panels(op, weights, first_row, rows, first_panel, end_panel);
    with_rows(rows, [&](auto r) { stream_panels<decltype(r)::value>(op, weights, first_row, first_panel, end_panel); });
  });
}

}  // namespace
}  // namespace hotseat

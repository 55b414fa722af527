// A LoRA update of some rows. The down and up products are in one routine, so that no thread waits between them.
#pragma once

#include "tile.h"

namespace hotseat {
namespace {

// Calls use(tile, column) with each tile of x @ weight.T.
template <int R, class T, class Use>
INLINE void for_tiles(const float* const* x, const T* weights, const Matrix& weight, Use use) {
  for_panels<R>(0, ceil_div(weight.out, kPanel), [&](auto panels, Size panel) {
    constexpr int P = decltype(panels)::value;
    const T* from = weights + panel * weight.in * kPanel;
    // An up matrix's panels are so short that the prefetch must reach into later panels.
    constexpr Size kBytesAhead = 4096;
    Size bytes = P * weight.panel_bytes <= kBytesAhead ? kBytesAhead : kBytesAhead / P;
    Tile<R, P> tile;
    tile.add(x, 0, from, weight.in * kPanel, weight.in, {reinterpret_cast<const char*>(from) + bytes, kTwoSteps<T>});
    use(tile, panel * kPanel);
  });
}

template <int R, class T>
__attribute__((flatten, noinline)) void update_rows(const LowRank& update, const T* down, Rows x, Rows out,
                                                    const int32_t* rows) {
  float storage[R][kMaxRank];
  const float* inputs[R];
  float *hidden[R], *outputs[R];
  UNROLL for (int r = 0; r < R; r++) {
    inputs[r] = x.data + rows[r] * x.stride;
    hidden[r] = storage[r];
    outputs[r] = out.data + rows[r] * out.stride + update.start;
  }
  for_tiles<R>(inputs, down, update.down,
               [&](const auto& tile, Size column) { tile.write(hidden, column, kMaxRank - column); });
  for_tiles<R>(hidden, static_cast<const T*>(update.up.data), update.up,
               [&](const auto& tile, Size column) { tile.add_to(outputs, column, update.up.out - column); });
}

void add_low_rank(const LowRank& update, Rows x, Rows out, const int32_t* rows, Size count) {
  for_parts(count, kTileRows, [&](Size first, Size tile_rows) {
    with_type(update.down.type, update.down.data, [&](const auto* down) {
      with_rows(tile_rows, [&](auto r) { update_rows<decltype(r)::value>(update, down, x, out, rows + first); });
    });
  });
}

}  // namespace
}  // namespace hotseat

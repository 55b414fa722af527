// The microkernel of the matmul and of both products of attention: R rows times P panels, accumulated in registers.
// Every output is a single running sum over the inner dimension (the depth), so its bits do not depend on R or P.
#pragma once

#include "simd.h"

namespace hotseat {
namespace {

// What to prefetch while computing: memory from `next` on, moving `step` bytes for every two steps of depth.
struct Prefetch {
  const void* next;
  Size step;
};

template <class T>
constexpr Size kTwoSteps = 2 * kPanel * sizeof(T);

template <int R, int P>
struct Tile {
  Vec sums[R][2 * P];

  INLINE Tile() {
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < 2 * P; v++) sums[r][v] = Vec{};
    }
  }

  // Adds rows[r][offset + k] * panels[p * panel_stride + k * kPanel + column] for k below `depth`.
  template <class T>
  INLINE void add(const float* const* rows, Size offset, const T* panels, Size panel_stride, Size depth,
                  Prefetch ahead) {
    const char* next = static_cast<const char*>(ahead.next);
    Size k = 0;
    for (; k + 2 <= depth; k += 2, next += ahead.step) {
      UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(next + p * panel_stride * sizeof(T), 0, 2);
      step(rows, offset + k, panels + k * kPanel, panel_stride);
      step(rows, offset + k + 1, panels + (k + 1) * kPanel, panel_stride);
    }
    if (k < depth) step(rows, offset + k, panels + k * kPanel, panel_stride);
  }

  template <class T>
  INLINE void step(const float* const* rows, Size k, const T* panels, Size panel_stride) {
    UNROLL for (int p = 0; p < P; p++) {
      Vec low, high;
      load_step(panels + p * panel_stride, low, high);
      UNROLL for (int r = 0; r < R; r++) {
        Vec x = splat(rows[r][k]);
        accumulate(sums[r][2 * p], x, low);
        accumulate(sums[r][2 * p + 1], x, high);
      }
    }
  }

  // Stores the first `width` columns of each row at rows[r] + offset.
  INLINE void write(float* const* rows, Size offset, Size width) const {
    if (width >= P * kPanel) {
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int v = 0; v < 2 * P; v++) store(rows[r] + offset + v * kLanes, sums[r][v]);
      }
      return;
    }
    float padded[R][P * kPanel];
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < 2 * P; v++) store(padded[r] + v * kLanes, sums[r][v]);
    }
    for (int r = 0; r < R; r++) std::memcpy(rows[r] + offset, padded[r], width * sizeof(float));
  }

  // Like `write`, but adds to what is there.
  INLINE void add_to(float* const* rows, Size offset, Size width) const {
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < 2 * P; v++) {
        float* to = rows[r] + offset + v * kLanes;
        Size lanes = width >= P * kPanel ? kLanes : width - v * kLanes;
        store(to, load(to, lanes) + sums[r][v], lanes);
      }
    }
  }
};

template <int R, int P>
INLINE void write_output(const Linear& op, Tile<R, P>& tile, Size row, Size column) {
  float* out[R];
  UNROLL for (int r = 0; r < R; r++) out[r] = op.out.data + (row + r) * op.out.stride;
  Size width = min(P * kPanel, op.weight.out - column);
  if (op.bias) {
    UNROLL for (int v = 0; v < 2 * P; v++) {
      Vec bias = load(op.bias + column + v * kLanes, width - v * kLanes);
      UNROLL for (int r = 0; r < R; r++) tile.sums[r][v] += bias;
    }
  }
  tile.write(out, column, width);
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body` with the number of rows as a compile-time constant.
template <class Body>
INLINE void with_rows(Size rows, Body body) {
  static_assert(kTileRows == 6);
  switch (rows) {
    case 1: return body(Count<1>());
    case 2: return body(Count<2>());
    case 3: return body(Count<3>());
    case 4: return body(Count<4>());
    case 5: return body(Count<5>());
    case 6: return body(Count<6>());
  }
}

// Calls body(first, count) for the fewest parts of at most `max_size`, split evenly: 16 rows become 6 + 5 + 5.
template <class Body>
INLINE void for_parts(Size count, Size max_size, Body body) {
  const Size parts = ceil_div(count, max_size), min_size = count / parts, longer = count % parts;
  for (Size part = 0; part < parts; part++) body(part * min_size + min(part, longer), min_size + (part < longer));
}

// Calls body(Count<P>, panel) over a range of panels. With few rows, taking several panels at once
// gives enough independent sums to hide the latency of a multiply-add.
template <int R, class Body>
INLINE void for_panels(Size panel, Size end, Body body) {
  constexpr int P = R == 1 ? 4 : R == 2 ? 2 : 1;
  for (; panel + P <= end; panel += P) body(Count<P>(), panel);
  if constexpr (P > 1) {
    for (; panel < end; panel++) body(Count<1>(), panel);
  }
}

}  // namespace
}  // namespace hotseat

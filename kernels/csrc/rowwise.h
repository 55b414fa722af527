// The operations that work on one token at a time: norms, activations and RoPE.
#pragma once

#include "simd.h"

namespace hotseat {
namespace {

// Calls body(start, lanes) over a row; `lanes` is a constant except in the tail.
template <class Body>
INLINE void for_lanes(Size width, Body body) {
  Size i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

__attribute__((flatten)) void combine(const float* x, float x_scale, const float* y, float y_scale, float* out,
                                      Size width) {
  for_lanes(width, [&](Size i, Size lanes) {
    Vec scaled = load(x + i, lanes) * x_scale;
    store(out + i, y ? fma(load(y + i, lanes), splat(y_scale), scaled) : scaled, lanes);
  });
}

__attribute__((flatten)) void add_norm(const Norm& op, float* residual, const float* x, float* out) {
  Vec total = {};
  for_lanes(op.width, [&](Size i, Size lanes) {
    Vec row = load(residual + i, lanes);
    if (x) store(residual + i, row += load(x + i, lanes), lanes);
    total += row;
  });
  float mean = op.centre ? sum(total) / op.width : 0.f;

  Vec squares = {};
  for_lanes(op.width, [&](Size i, Size lanes) {
    Vec row = blend(first_lanes(lanes), load(residual + i, lanes) - mean, Vec{});
    squares = fma(row, row, squares);
  });
  float scale = 1.f / __builtin_sqrtf(sum(squares) / op.width + op.eps);

  for_lanes(op.width, [&](Size i, Size lanes) {
    Vec row = (load(residual + i, lanes) - mean) * scale;
    if (op.weight) row *= load(op.weight + i, lanes);
    store(out + i, op.bias ? row + load(op.bias + i, lanes) : row, lanes);
  });
}

// x P(Z < x) is max(x, 0) - |x| P(Z < -|x|). The polynomial is a minimax fit to the logarithm of that tail, which
// leaves an error of 1e-7 in the result. Past 6, the tail is less than that.
INLINE Vec gelu(Vec x) {
  Vec abs_x = minimum(Vec(Bits(x) & 0x7fffffff), splat(6.f)), series = splat(1.96418674e-5f);
  series = fma(series, abs_x, splat(-5.03948381e-4f));
  series = fma(series, abs_x, splat(5.50361374e-3f));
  series = fma(series, abs_x, splat(-0.0368690041f));
  series = fma(series, abs_x, splat(-0.318112434f));
  series = fma(series, abs_x, splat(-0.797913501f));
  series = fma(series, abs_x, splat(-0.693146388f));
  return fma(-abs_x, exp(series), maximum(Vec{}, x));
}

INLINE Vec times_sigmoid(Vec x, Vec y) { return x / (1.f + exp(-y)); }

__attribute__((flatten)) void activate(Activation kind, float limit, const float* gate, const float* up, float* out,
                                       Size width) {
  auto apply = [&](auto activation) {
    for_lanes(width, [&](Size i, Size lanes) {
      Vec result = activation(load(gate + i, lanes));
      store(out + i, up ? result * load(up + i, lanes) : result, lanes);
    });
  };
  switch (kind) {
    case Activation::silu: return apply([](Vec x) { return times_sigmoid(x, x); });
    case Activation::gelu: return apply([](Vec x) { return gelu(x); });
    case Activation::gelu_tanh:
      // The tanh form of GELU is x * sigmoid(y) too, as (1 + tanh(y / 2)) / 2 is sigmoid(y).
      return apply([](Vec x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); });
    case Activation::relu2: return apply([](Vec x) { return maximum(Vec{}, x) * maximum(Vec{}, x); });
    case Activation::sigmoid: return apply([](Vec x) { return times_sigmoid(splat(1.f), x); });
    case Activation::identity: return apply([](Vec x) { return x; });
    case Activation::clamped_swiglu:
      return for_lanes(width, [&](Size i, Size lanes) {
        Vec x = minimum(splat(limit), load(gate + i, lanes));
        Vec factor = maximum(splat(-limit), minimum(splat(limit), load(up + i, lanes))) + 1.f;
        store(out + i, times_sigmoid(x, 1.702f * x) * factor, lanes);
      });
  }
}

INLINE void rotate_halves(float* x, const float* cosines, const float* sines, Size half) {
  for_lanes(half, [&](Size i, Size lanes) {
    Vec cos = load(cosines + i, lanes), sin = load(sines + i, lanes);
    Vec first = load(x + i, lanes), second = load(x + half + i, lanes);
    store(x + i, first * cos - second * sin, lanes);
    store(x + half + i, second * cos + first * sin, lanes);
  });
}

INLINE void rotate_neighbours(float* __restrict x, const float* cosines, const float* sines, Size half) {
  for (Size i = 0; i < half; i++) {
    float first = x[2 * i], second = x[2 * i + 1];
    x[2 * i] = first * cosines[i] - second * sines[i];
    x[2 * i + 1] = second * cosines[i] + first * sines[i];
  }
}

__attribute__((flatten)) void rope(float* x, Size heads, Size head_size, const float* angles, Size rotary_dim,
                                   bool interleaved) {
  const Size half = rotary_dim / 2;
  for (; heads > 0; heads--, x += head_size) {
    if (interleaved) {
      rotate_neighbours(x, angles, angles + half, half);
    } else {
      rotate_halves(x, angles, angles + half, half);
    }
  }
}

}  // namespace
}  // namespace hotseat

// What all operations share, and those that work row by row.
#include "cpu.h"

#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

namespace hotseat {
namespace {

constexpr Size kCacheLine = 64;

}  // namespace

void check_indices(const int32_t* indices, Size count, Size limit, const char* what, Size min_index) {
  for (Size i = 0; i < count; i++) {
    if (indices[i] >= min_index && indices[i] < limit) continue;
    throw std::out_of_range(std::string(what) + " " + std::to_string(indices[i]) + " is not in the range " +
                            std::to_string(min_index) + " to " + std::to_string(limit - 1));
  }
}

void Buckets::fill(const int32_t* keys, Size count, Size limit) {
  // Key k is counted in starts[k + 2], so the prefix sum leaves its bucket's start in starts[k + 1]. Filling the bucket
  // moves that entry to the bucket's end, which is the start of bucket k + 1.
  starts.assign(limit + 2, 0);
  for (Size i = 0; i < count; i++) {
    if (keys[i] >= 0) starts[keys[i] + 2]++;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  members.resize(starts.back());
  for (Size i = 0; i < count; i++) {
    if (keys[i] >= 0) members[starts[keys[i] + 1]++] = int32_t(i);
  }
}

Cpu::Cpu(int threads, bool portable, bool avx512) : pool_(std::max(threads, 1)), scratch_(pool_.size()) {
#ifdef WITH_AVX2
  // Every CPU with both of these has F16C too.
  if (portable || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  routines_ = avx2_routines, instruction_set_ = "avx2";
  avx512_ = avx512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
  if (avx512_) routines_.linear = avx512_linear, routines_.recur = avx512_recur, instruction_set_ = "avx512";
#endif
}

void Cpu::reserve_scratch(Size size) {
  for (auto& each : scratch_) grow_to(each, size + kCacheLine / sizeof(float));
}

float* Cpu::scratch(int thread) {
  return floats(ceil_div(reinterpret_cast<Address>(scratch_[thread].data()), kCacheLine) * kCacheLine);
}

void Cpu::take(Address x, Size stride, Size rows, Size width, Address indices, Size count, Address out) {
  check_indices(ints(indices), count, rows, "row");
  for_rows(count, width, [&](Size row) {
    std::memcpy(floats(out) + row * width, floats(x) + ints(indices)[row] * stride, width * sizeof(float));
  });
}

void Cpu::add_norm(Address residual, Size residual_stride, Address x, Size x_stride, Size rows, Size width,
                   Address weight, Address bias, float eps, bool centre, Address out) {
  Norm op = {floats(weight), floats(bias), width, eps, centre};
  for_rows(rows, width, [&](Size row) {
    const float* added = x ? floats(x) + row * x_stride : nullptr;
    routines_.add_norm(op, floats(residual) + row * residual_stride, added, floats(out) + row * width);
  });
}

void Cpu::activate(Address x, Size stride, Size rows, Size width, Activation kind, bool gated, Address out) {
  for_rows(rows, width, [&](Size row) {
    const float* gate = floats(x) + row * stride;
    routines_.activate(kind, 0.f, gate, gated ? gate + width : nullptr, floats(out) + row * width, width);
  });
}

void Cpu::gate(Address gate, Size gate_stride, Size gate_width, Address x, Size x_stride, Size rows, Size width,
               Activation kind, Address out) {
  for_rows(rows, width, [&](Size row) {
    const float *gates = floats(gate) + row * gate_stride, *gated = floats(x) + row * x_stride;
    float* to = floats(out) + row * width;
    if (gate_width == width) return routines_.activate(kind, 0.f, gates, gated, to, width);
    float factor;
    routines_.activate(kind, 0.f, gates, nullptr, &factor, 1);
    routines_.combine(gated, factor, nullptr, 0.f, to, width);
  });
}

void Cpu::combine(Address x, Size x_stride, float x_scale, Address y, Size y_stride, float y_scale, Size rows,
                  Size width, Address out) {
  for_rows(rows, width, [&](Size row) {
    const float* added = y ? floats(y) + row * y_stride : nullptr;
    routines_.combine(floats(x) + row * x_stride, x_scale, added, y_scale, floats(out) + row * width, width);
  });
}

void Cpu::group_norm(Address x, Size stride, Size rows, Size width, Address weight, Size group, float eps,
                     Address out) {
  for_rows(rows, width, [&](Size row) {
    for (Size first = 0; first < width; first += group) {
      Norm op = {floats(weight) + first, nullptr, group, eps, false};
      routines_.add_norm(op, floats(x) + row * stride + first, nullptr, floats(out) + row * width + first);
    }
  });
}

}  // namespace hotseat

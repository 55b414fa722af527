// What all operations share, and those that work row by row.
#include "cpu.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace hotseat {
namespace {

const Routines& best_routines() {
#ifdef WITH_AVX2
  // Every CPU with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2_routines;
#endif
  return portable_routines;
}

}  // namespace

void check_indices(const int32_t* indices, Size count, Size limit, const char* what, Size min_index) {
  for (Size i = 0; i < count; i++) {
    if (indices[i] >= min_index && indices[i] < limit) continue;
    throw std::out_of_range(std::string(what) + " " + std::to_string(indices[i]) + " is not in the range " +
                            std::to_string(min_index) + " to " + std::to_string(limit - 1));
  }
}

Cpu::Cpu(int threads, bool portable)
    : routines_(portable ? portable_routines : best_routines()), pool_(std::max(threads, 1)), scores_(pool_.size()) {}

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
    routines_.activate(kind, gate, gated ? gate + width : nullptr, floats(out) + row * width, width);
  });
}

}  // namespace hotseat

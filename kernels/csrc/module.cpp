// The Python module: cuts each operation into tasks for the pool, and checks every index that it is given.
//
// Tensors arrive as plain addresses, which the Python side vouches for. That costs a fraction of a DLPack
// exchange, and the module links no libtorch. One thread at a time may call it.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "pool.h"
#include "routines.h"

namespace nb = nanobind;

namespace hotseat {
namespace {

using Address = uintptr_t;

float* floats(Address address) { return reinterpret_cast<float*>(address); }
const int32_t* ints(Address address) { return reinterpret_cast<const int32_t*>(address); }
Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }

void check_indices(const int32_t* indices, Size count, Size limit, const char* what, Size least = 0) {
  for (Size i = 0; i < count; i++) {
    if (indices[i] >= least && indices[i] < limit) continue;
    throw std::out_of_range(std::string(what) + " " + std::to_string(indices[i]) + " is not in the range " +
                            std::to_string(least) + " to " + std::to_string(limit - 1));
  }
}

const Routines& best_routines() {
#ifdef WITH_AVX2
  // Every CPU with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2_routines;
#endif
  return portable_routines;
}

// Calls that were made once, to be made again on what their addresses hold by then.
struct Tape {
  std::vector<std::function<void()>> calls;

  void play() const {
    for (const auto& call : calls) call();
  }
};

class Cpu {
 public:
  // Where calls are noted, if anywhere.
  Tape* tape = nullptr;

  Cpu(int threads, bool portable)
      : routines_(portable ? portable_routines : best_routines()), pool_(std::max(threads, 1)), scores_(pool_.size()) {}

  const char* instruction_set() const { return &routines_ == &portable_routines ? "portable" : "avx2"; }

  void pack(const Matrix& packed, Address source) {
    pool_.run(ceil_div(packed.out, kPanel), [&](Size panel, int) { routines_.pack(packed, floats(source), panel); });
  }

  void embed(const Matrix& weight, Address ids, Size rows, float scale, Address out) {
    check_indices(ints(ids), rows, weight.out, "embedding row");
    for_rows(rows, weight.in, [&](Size row) {
      float* to = floats(out) + row * weight.in;
      routines_.embed(weight, ints(ids)[row], to);
      for (Size i = 0; scale != 1.f && i < weight.in; i++) to[i] *= scale;
    });
  }

  void linear(const Matrix& weight, Address x, Size stride, Size rows, Address bias, Address out) {
    if (rows == 0) return;
    Linear op = {{floats(x), stride}, {floats(out), weight.out}, weight, floats(bias), nullptr, nullptr};
    Size item = sizeof(float);
    if (weight.type == Type::int8) {
      Size width = ceil_div(weight.in, kGroup) * kGroup;
      whole_.resize(std::max<size_t>(whole_.size(), rows * width));
      scales_.resize(std::max<size_t>(scales_.size(), rows));
      for_rows(rows, width, [&](Size row) {
        scales_[row] = routines_.quantize_row(floats(x) + row * stride, weight.in, &whole_[row * width]);
      });
      op.whole = whole_.data(), op.scales = scales_.data(), item = sizeof(int16_t);
    }
    // A band of rows stays in the second-level cache while the panels pass by.
    Size band_tiles = std::max<Size>(kBandBytes / (kTileRows * weight.in * item), 4);
    Size tiles = ceil_div(rows, kTileRows), bands = ceil_div(tiles, band_tiles);
    Size band = ceil_div(tiles, bands) * kTileRows;
    Size panels = ceil_div(weight.out, kPanel), group = rows == 1 ? 4 : 2, groups = ceil_div(panels, group);
    pool_.run(ceil_div(rows, band) * groups, [&](Size task, int) {
      Size row = task / groups * band, panel = task % groups * group;
      routines_.linear(op, row, std::min(row + band, rows), panel, std::min(panel + group, panels));
    });
  }

  void take(Address x, Size stride, Size rows, Size width, Address chosen, Size count, Address out) {
    check_indices(ints(chosen), count, rows, "row");
    for_rows(count, width, [&](Size row) {
      std::memcpy(floats(out) + row * width, floats(x) + ints(chosen)[row] * stride, width * sizeof(float));
    });
  }

  void add_norm(Address residual, Size residual_stride, Address x, Size x_stride, Size rows, Size width,
                Address weight, Address bias, float eps, bool centre, Address out) {
    Norm op = {floats(weight), floats(bias), width, eps, centre};
    for_rows(rows, width, [&](Size row) {
      const float* added = x ? floats(x) + row * x_stride : nullptr;
      routines_.add_norm(op, floats(residual) + row * residual_stride, added, floats(out) + row * width);
    });
  }

  void activate(Address x, Size stride, Size rows, Size width, Activation kind, bool gated, Address out) {
    for_rows(rows, width, [&](Size row) {
      const float* gate = floats(x) + row * stride;
      routines_.activate(kind, gate, gated ? gate + width : nullptr, floats(out) + row * width, width);
    });
  }

  void write_kv(const Cache& cache, Address queries, Size query_stride, Address keys, Size key_stride, Address values,
                Size value_stride, Size rows, Size heads, Address slots, Address positions, Address table,
                Size table_rows, Size turned, Address query_norm, Address key_norm, float eps) {
    check_indices(ints(slots), rows, cache.blocks * kPanel, "cache slot", -1);
    if (turned) check_indices(ints(positions), rows, table_rows, "position");
    const Size size = cache.head_size;
    auto prepare = [&](float* x, Size count, Address weight, Size row) {
      Norm norm = {floats(weight), nullptr, size, eps, false};
      for (Size i = 0; weight && i < count; i++) routines_.add_norm(norm, x + i * size, nullptr, x + i * size);
      if (turned) routines_.rope(x, count, size, floats(table) + ints(positions)[row] * turned, turned);
    };
    // Tokens of one block share cache lines, so a thread takes a block's worth at a time.
    pool_.run(ceil_div(rows, kPanel), [&](Size task, int) {
      for (Size row = task * kPanel; row < std::min((task + 1) * kPanel, rows); row++) {
        prepare(floats(queries) + row * query_stride, heads, query_norm, row);
        if (ints(slots)[row] < 0) continue;
        float* key = floats(keys) + row * key_stride;
        prepare(key, cache.kv_heads, key_norm, row);
        routines_.write_kv(cache, key, floats(values) + row * value_stride, ints(slots)[row]);
      }
    });
  }

  void attention(const Cache& cache, Address queries, Size stride, Size rows, Size heads, Size sequences,
                 Address query_starts, Address context_lens, Address block_starts, Address blocks, Size block_count,
                 float scale, float cap, Size window, bool causal, Address out) {
    Attention op = {{floats(queries), stride}, {floats(out), heads * cache.head_size}, cache, heads / cache.kv_heads,
                    scale, cap, causal && window > 0 ? window : INT32_MAX, causal};
    check_indices(ints(query_starts), sequences + 1, rows + 1, "query row");
    tiles_.clear();
    Size most_blocks = 0;
    for (Size i = 0; i < sequences; i++) {
      Size first = ints(query_starts)[i], tokens = ints(query_starts)[i + 1] - first, length = ints(context_lens)[i];
      if (tokens == 0) continue;
      Size start = ints(block_starts)[i], end_block = ceil_div(length, kPanel);
      if (tokens < 0 || tokens > length || start < 0 || start + end_block > block_count) {
        throw std::out_of_range("a sequence's rows, context and blocks do not agree");
      }
      const int32_t* table = ints(blocks) + start;
      Size first_block = std::max<Size>(length - tokens + 1 - op.window, 0) / kPanel;
      check_indices(table + first_block, end_block - first_block, cache.blocks, "block");
      most_blocks = std::max(most_blocks, end_block - first_block);
      for (Size head = 0; head < cache.kv_heads; head++) {
        for (Size row = 0; row < tokens * op.group; row += kTileRows) {
          Size count = std::min(kTileRows, tokens * op.group - row);
          tiles_.push_back({table, first, length - tokens, length, head, row, count});
        }
      }
    }
    // What a buffer held before could be subnormal, and slow down all that follows.
    std::fill(floats(out) + ints(query_starts)[sequences] * op.out.stride, floats(out) + rows * op.out.stride, 0.f);
    for (auto& scores : scores_) scores.resize(std::max<size_t>(scores.size(), kTileRows * most_blocks * kPanel));
    pool_.run(tiles_.size(), [&](Size task, int thread) { routines_.attend(op, tiles_[task], scores_[thread].data()); });
  }

 private:
  static constexpr Size kBandBytes = 256 << 10;
  // Fewer elements than this are done sooner than another thread could be told of them.
  static constexpr Size kTaskElements = 4096;

  template <class Body>
  void for_rows(Size rows, Size width, const Body& body) {
    Size each = ceil_div(kTaskElements, std::max<Size>(width, 1));
    pool_.run(ceil_div(rows, each), [&](Size task, int) {
      for (Size row = task * each; row < std::min((task + 1) * each, rows); row++) body(row);
    });
  }

  const Routines& routines_;
  Pool pool_;
  std::vector<AttentionTile> tiles_;
  std::vector<std::vector<float>> scores_;  // one for each thread
  std::vector<int16_t> whole_;
  std::vector<float> scales_;
};

// The method, which also goes on the tape if there is one.
template <class... Arguments>
auto taped(void (Cpu::*method)(Arguments...)) {
  return [method](Cpu& cpu, Arguments... arguments) {
    if (cpu.tape) cpu.tape->calls.push_back([&cpu, method, arguments...] { (cpu.*method)(arguments...); });
    (cpu.*method)(arguments...);
  };
}

}  // namespace
}  // namespace hotseat

NB_MODULE(_native, m) {
  using namespace hotseat;
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  nb::enum_<Type>(m, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("int8", Type::int8);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::class_<Matrix>(m, "Matrix").def("__init__", [](Matrix* self, Address data, Type type, Size out, Size in) {
    new (self) Matrix{floats(data), type, out, in};
  });
  nb::class_<Cache>(m, "Cache").def(
      "__init__", [](Cache* self, Address keys, Address values, Type type, Size blocks, Size kv_heads, Size head_size) {
        Size value_size = ceil_div(head_size, kPanel) * kPanel;
        new (self) Cache{floats(keys), floats(values), type, blocks, kv_heads, head_size, value_size};
      });
  nb::class_<Tape>(m, "Tape").def(nb::init<>()).def("play", &Tape::play, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Cpu>(m, "Cpu")
      .def(nb::init<int, bool>())
      .def("record", [](Cpu& cpu, Tape* tape) { cpu.tape = tape; }, nb::arg("tape").none())
      .def_prop_ro("instruction_set", &Cpu::instruction_set)
      .def("pack", &Cpu::pack)
      .def("embed", taped(&Cpu::embed))
      .def("linear", taped(&Cpu::linear))
      .def("take", taped(&Cpu::take))
      .def("add_norm", taped(&Cpu::add_norm))
      .def("activate", taped(&Cpu::activate))
      .def("write_kv", taped(&Cpu::write_kv))
      .def("attention", taped(&Cpu::attention));
}

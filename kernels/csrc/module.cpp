// The Python module: the bindings, and the recording of calls.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cpu.h"

namespace nb = nanobind;

namespace hotseat {
namespace {

// Recorded calls, which `play` repeats on whatever their addresses hold by then. It is the CPU's CUDA graph.
struct Tape {
  std::vector<std::function<void()>> calls;

  void play() const {
    for (const auto& call : calls) call();
  }
};

struct Recorder : Cpu {
  using Cpu::Cpu;

  // The tape that calls are recorded on, or null.
  Tape* tape = nullptr;
};

// Wraps a method so that each call is also recorded, if there is a tape.
template <class... Arguments>
auto taped(void (Cpu::*method)(Arguments...)) {
  return [method](Recorder& cpu, Arguments... arguments) {
    if (cpu.tape) cpu.tape->calls.push_back([&cpu, method, arguments...] { (cpu.*method)(arguments...); });
    (cpu.*method)(arguments...);
  };
}

}  // namespace
}  // namespace hotseat

NB_MODULE(_native, m) {
  using namespace hotseat;
  using namespace nb::literals;
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  m.attr("INT16_SPAN") = kInt16Span;
  m.attr("MIN_SPAN") = kMinSpan;
  m.attr("MAX_SPAN") = kMaxSpan;
  m.attr("MAX_RANK") = kMaxRank;
  nb::enum_<Type>(m, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("int16", Type::int16)
      .value("int8", Type::int8)
      .value("nibbles", Type::nibbles)
      .value("bytes", Type::bytes)
      .value("offset_bytes", Type::offset_bytes)
      .value("float8", Type::float8)
      .value("nvfp4", Type::nvfp4)
      .value("mxfp4", Type::mxfp4);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("identity", Activation::identity)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::class_<Heads>(m, "Heads").def("__init__", [](Heads* self, Address data, Size row_stride, Size head_stride) {
    new (self) Heads{floats(data), row_stride, head_stride};
  });
  nb::class_<Matrix>(m, "Matrix").def("__init__", [](Matrix* self, Address data, Type type, Size out, Size in,
                                                     Size panel_bytes, Size span, Address order) {
    new (self) Matrix{floats(data), type, out, in, panel_bytes, span, ints(order)};
  });
  nb::class_<LowRank>(m, "LowRank").def(nb::init<Size, Matrix, Matrix>());
  nb::class_<Experts>(m, "Experts").def("__init__", [](Experts* self, std::vector<Matrix> matrices) {
    new (self) Experts{std::make_shared<decltype(matrices)>(std::move(matrices))};
  });
  nb::class_<Adapters>(m, "Adapters").def("__init__", [](Adapters* self, std::vector<std::vector<LowRank>> updates) {
    new (self) Adapters{std::make_shared<decltype(updates)>(std::move(updates))};
  });
  nb::class_<Mixture>(m, "Mixture")
      .def(nb::init<Experts, Experts, Activation, Size, bool, bool, float, Address, Address, bool, Address, Size, Size,
                    Address, bool>(),
           "up"_a, "down"_a, "activation"_a, "top_k"_a, "renormalize"_a, "gated"_a, "limit"_a, "up_bias"_a,
           "down_bias"_a, "sigmoid"_a, "choice_bias"_a, "groups"_a, "top_groups"_a, "scales"_a, "weights_inputs"_a);
  nb::class_<Cache>(m, "Cache").def("__init__", [](Cache* self, Address keys, Address values, Type type, Size blocks,
                                                   Size kv_heads, Size head_size, Size value_size) {
    new (self) Cache{floats(keys), floats(values), type, blocks, kv_heads, head_size, value_size};
  });
  nb::class_<Rotation>(m, "Rotation").def(nb::init<Address, Address, Size, Size, bool>());
  nb::class_<HeadNorms>(m, "HeadNorms").def(nb::init<Address, Address, float, bool>());
  nb::class_<States>(m, "States").def("__init__", [](States* self, Address inputs, Address matrices, Size slots,
                                                     Size channels, Size width, Size heads, Size key_size,
                                                     Size value_size) {
    new (self) States{floats(inputs), floats(matrices), slots, channels, width, heads, key_size, value_size};
  });
  nb::class_<StateSlots>(m, "StateSlots").def(nb::init<Size, Size, Address, Address, Address>());
  nb::class_<RecurrenceRule>(m, "RecurrenceRule").def(nb::init<Address, Address, float, float, Address>());
  nb::class_<Tape>(m, "Tape").def(nb::init<>()).def("play", &Tape::play, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Recorder>(m, "Cpu")
      .def(nb::init<int, bool, bool>())
      .def("record", [](Recorder& cpu, Tape* tape) { cpu.tape = tape; }, nb::arg("tape").none())
      .def_prop_ro("instruction_set", &Cpu::instruction_set)
      .def("pack", &Cpu::pack)
      .def("pack_quantized", &Cpu::pack_quantized)
      .def("embed", taped(&Cpu::embed))
      .def("linear", taped(&Cpu::linear))
      .def("linear_by_head", taped(&Cpu::linear_by_head))
      .def("add_low_rank", taped(&Cpu::add_low_rank))
      .def("mix_experts", taped(&Cpu::mix_experts))
      .def("take", taped(&Cpu::take))
      .def("add_norm", taped(&Cpu::add_norm))
      .def("activate", taped(&Cpu::activate))
      .def("gate", taped(&Cpu::gate))
      .def("combine", taped(&Cpu::combine))
      .def("group_norm", taped(&Cpu::group_norm))
      .def("write_kv", taped(&Cpu::write_kv))
      .def("write_latent", taped(&Cpu::write_latent))
      .def("attention", taped(&Cpu::attention))
      .def("convolve", taped(&Cpu::convolve))
      .def("recur", taped(&Cpu::recur));
}

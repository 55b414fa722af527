// Packing matrices, and the operations that read one.
#include <stdexcept>

#include "cpu.h"

namespace hotseat {
namespace {

// Rows are multiplied in bands of this size, which stay in the L2 cache while the panels stream past.
// CPUs with AVX-512 have an L2 cache of 1 MiB or more.
constexpr Size kBandBytes = 256 << 10, kWideBandBytes = 512 << 10;

bool takes_integers(Type type) { return type >= Type::int16 && type != Type::float8; }

// The last matmul whose field `first` is no more than `index`.
template <class Matmul>
const Matmul& owner(const std::vector<Matmul>& matmuls, Size Matmul::*first, Size index) {
  return std::partition_point(matmuls.begin(), matmuls.end(), [&](auto& each) { return each.*first <= index; })[-1];
}

}  // namespace

void Cpu::pack(const Matrix& packed, Address source) {
  pool_.run(ceil_div(packed.out, kPanel), [&](Size panel, int) { routines_.pack(packed, floats(source), panel); });
}

void Cpu::pack_quantized(const Matrix& packed, Address values, Address scales, Address zeros, Address row_scales,
                         Size group) {
  if (packed.order) check_indices(packed.order, packed.in, packed.in, "input");
  Quantized source = {reinterpret_cast<const uint8_t*>(values), reinterpret_cast<const void*>(scales),
                      reinterpret_cast<const int16_t*>(zeros), floats(row_scales), group};
  pool_.run(ceil_div(packed.out, kPanel), [&](Size panel, int) { routines_.pack_quantized(packed, source, panel); });
}

void Cpu::embed(const Matrix& weight, Address ids, Size rows, float scale, Address out) {
  if (has_spans(weight.type)) throw std::invalid_argument("a matrix that came quantized cannot be an embedding");
  check_indices(ints(ids), rows, weight.out, "embedding row");
  for_rows(rows, weight.in, [&](Size row) {
    float* to = floats(out) + row * weight.in;
    routines_.embed(weight, ints(ids)[row], to);
    for (Size i = 0; scale != 1.f && i < weight.in; i++) to[i] *= scale;
  });
}

void Cpu::linear(const Matrix& weight, Address x, Size stride, Size rows, Address bias, Address out) {
  if (rows == 0) return;
  matmuls_.assign(1, {{{floats(x), stride}, {floats(out), weight.out}, weight, floats(bias)}, rows});
  multiply();
}

void Cpu::linear_by_head(const Experts& weights, const Heads& x, Size rows, Size size, Address out) {
  if (rows == 0) return;
  const Matrix& first = weights.matrices->at(0);
  const Size heads = weights.matrices->size(), copied = size - first.in, out_size = first.out + copied;
  const Heads to = {floats(out), heads * out_size, out_size};
  matmuls_.clear();
  for (Size head = 0; head < heads; head++) {
    const Rows inputs = {head_of(x, 0, head), x.row_stride}, outputs = {head_of(to, 0, head), to.row_stride};
    matmuls_.push_back({{inputs, outputs, (*weights.matrices)[head]}, rows});
  }
  multiply();
  if (copied == 0) return;
  for_rows(rows, heads * copied, [&](Size row) {
    for (Size head = 0; head < heads; head++) {
      std::copy_n(head_of(x, row, head) + first.in, copied, head_of(to, row, head) + first.out);
    }
  });
}

// Permutes the activations for matrices with their own order of columns, and quantizes them for integer weights.
void Cpu::prepare_inputs() {
  const Size in = matmuls_[0].op.weight.in;
  Size rows = 0, max_spans = 1;
  bool reorders = false, quantizes = false;
  for (Matmul& matmul : matmuls_) {
    matmul.first_row = rows, rows += matmul.rows;
    reorders |= matmul.op.weight.order != nullptr, quantizes |= takes_integers(matmul.op.weight.type);
    if (matmul.op.weight.span) max_spans = std::max(max_spans, ceil_div(in, matmul.op.weight.span));
  }
  if (!reorders && !quantizes) return;
  for (Matmul& matmul : matmuls_) {
    if (reorders) matmul.reordered = grow_to(reordered_, rows * in) + matmul.first_row * in;
    if (!quantizes) continue;
    matmul.op.quantized_x = grow_to(quantized_x_, rows * quantized_width(in)) + matmul.first_row * quantized_width(in);
    matmul.op.x_params = grow_to(x_params_, rows * max_spans) + matmul.first_row * max_spans;
  }
  for_rows(rows, in, [&](Size index) {
    const Matmul& matmul = owner(matmuls_, &Matmul::first_row, index);
    const Linear& op = matmul.op;
    const Size row = index - matmul.first_row;
    const float* x = op.x.data + row * op.x.stride;
    if (op.weight.order) {
      float* to = matmul.reordered + row * in;
      for (Size k = 0; k < in; k++) to[k] = x[op.weight.order[k]];
      x = to;
    }
    if (takes_integers(op.weight.type)) routines_.quantize_row(op, row, x);
  });
  for (Matmul& matmul : matmuls_) {
    if (matmul.op.weight.order) matmul.op.x = {matmul.reordered, in};
  }
}

void Cpu::multiply() {
  prepare_inputs();
  const Size panels = ceil_div(matmuls_[0].op.weight.out, kPanel);
  Size tasks = 0;
  for (Matmul& matmul : matmuls_) {
    const Matrix& weight = matmul.op.weight;
    Size item = takes_integers(weight.type) ? sizeof(int16_t) : sizeof(float);
    Size band_tiles = std::max<Size>((avx512_ ? kWideBandBytes : kBandBytes) / (kTileRows * weight.in * item), 4);
    Size tiles = ceil_div(matmul.rows, kTileRows), bands = ceil_div(tiles, band_tiles);
    matmul.band = ceil_div(tiles, bands) * kTileRows;
    matmul.group = avx512_ && suits_avx512(weight, matmul.rows) ? kWidePanels : matmul.rows == 1 ? 4 : 2;
    matmul.first_task = tasks;
    tasks += ceil_div(matmul.rows, matmul.band) * ceil_div(panels, matmul.group);
  }
  pool_.run(tasks, [&](Size index, int) {
    const Matmul& matmul = owner(matmuls_, &Matmul::first_task, index);
    const Size task = index - matmul.first_task, groups = ceil_div(panels, matmul.group);
    const Size row = task / groups * matmul.band, end_row = std::min(row + matmul.band, matmul.rows);
    const Size panel = task % groups * matmul.group;
    routines_.linear(matmul.op, row, end_row, panel, std::min(panel + matmul.group, panels));
  });
}

}  // namespace hotseat

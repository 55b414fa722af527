// Packing matrices, and the operations that read one.
#include <stdexcept>

#include "cpu.h"

namespace hotseat {
namespace {

// A band of rows stays in the second-level cache while the panels pass by.
constexpr Size kBandBytes = 256 << 10;

bool takes_integers(Type type) { return type == Type::int8 || type == Type::bytes || type == Type::nibbles; }

// The last of the products whose `first` is no more than `index`.
template <class Product>
const Product& owner(const std::vector<Product>& products, Size Product::*first, Size index) {
  return std::partition_point(products.begin(), products.end(), [&](auto& each) { return each.*first <= index; })[-1];
}

}  // namespace

void Cpu::pack(const Matrix& packed, Address source) {
  pool_.run(ceil_div(packed.out, kPanel), [&](Size panel, int) { routines_.pack(packed, floats(source), panel); });
}

void Cpu::pack_quantized(const Matrix& packed, Address values, Address scales, Address zeros, Size group) {
  if (packed.order) check_indices(packed.order, packed.in, packed.in, "input");
  auto bytes = [](Address address) { return reinterpret_cast<const uint8_t*>(address); };
  Quantized source = {bytes(values), bytes(zeros), floats(scales), group};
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
  products_.assign(1, {{{floats(x), stride}, {floats(out), weight.out}, weight, floats(bias)}, rows});
  multiply();
}

// Puts the rows in each matrix's order, and rounds them for those of integers.
void Cpu::prepare_inputs() {
  const Size in = products_[0].op.weight.in, most_spans = ceil_div(in, kLeastSpan);
  Size rows = 0;
  bool reorders = false, rounds = false;
  for (Product& product : products_) {
    product.first_row = rows, rows += product.rows;
    reorders |= product.op.weight.order != nullptr, rounds |= takes_integers(product.op.weight.type);
  }
  if (!reorders && !rounds) return;
  for (Product& product : products_) {
    if (reorders) product.reordered = room(reordered_, rows * in) + product.first_row * in;
    if (!rounds) continue;
    product.op.whole = room(whole_, rows * whole_width(in)) + product.first_row * whole_width(in);
    product.op.rounding = room(rounding_, rows * most_spans) + product.first_row * most_spans;
  }
  for_rows(rows, in, [&](Size index) {
    const Product& product = owner(products_, &Product::first_row, index);
    const Linear& op = product.op;
    const Size row = index - product.first_row;
    const float* x = op.x.data + row * op.x.stride;
    if (op.weight.order) {
      float* to = product.reordered + row * in;
      for (Size k = 0; k < in; k++) to[k] = x[op.weight.order[k]];
      x = to;
    }
    if (takes_integers(op.weight.type)) routines_.round_row(op, row, x);
  });
  for (Product& product : products_) {
    if (product.op.weight.order) product.op.x = {product.reordered, in};
  }
}

void Cpu::multiply() {
  prepare_inputs();
  const Size panels = ceil_div(products_[0].op.weight.out, kPanel);
  Size tasks = 0;
  for (Product& product : products_) {
    const Matrix& weight = product.op.weight;
    Size item = takes_integers(weight.type) ? sizeof(int16_t) : sizeof(float);
    Size band_tiles = std::max<Size>(kBandBytes / (kTileRows * weight.in * item), 4);
    Size tiles = ceil_div(product.rows, kTileRows), bands = ceil_div(tiles, band_tiles);
    product.band = ceil_div(tiles, bands) * kTileRows;
    product.group = product.rows == 1 ? 4 : 2;
    product.first_task = tasks;
    tasks += ceil_div(product.rows, product.band) * ceil_div(panels, product.group);
  }
  pool_.run(tasks, [&](Size index, int) {
    const Product& product = owner(products_, &Product::first_task, index);
    const Size task = index - product.first_task, groups = ceil_div(panels, product.group);
    const Size row = task / groups * product.band, end_row = std::min(row + product.band, product.rows);
    const Size panel = task % groups * product.group;
    routines_.linear(product.op, row, end_row, panel, std::min(panel + product.group, panels));
  });
}

}  // namespace hotseat

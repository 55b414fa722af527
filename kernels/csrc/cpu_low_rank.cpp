// LoRA. Rows are grouped by adapter, so that each matrix is read once.
#include <stdexcept>

#include "cpu.h"

namespace hotseat {
namespace {

// The most rows in one task of a low-rank update.
constexpr Size kUpdateRows = 4 * kTileRows;

}  // namespace

void Cpu::add_low_rank(const Adapters& adapters, Address out, Size out_stride, Size out_width, Address x, Size x_stride,
                       Size x_width, Size rows, Address choices, Size count) {
  check_indices(ints(choices), rows, count, "adapter", -1);
  buckets_.fill(ints(choices), rows, count);
  updates_.clear();
  for (Size adapter = 0; adapter < std::min<Size>(count, adapters.updates->size()); adapter++) {
    for (const LowRank& update : (*adapters.updates)[adapter]) {
      if (update.down.in != x_width || update.start + update.up.out > out_width) {
        throw std::invalid_argument("a low-rank update does not fit its layer");
      }
      const Size end = buckets_.starts[adapter + 1];
      for (Size first = buckets_.starts[adapter]; first < end; first += kUpdateRows) {
        updates_.push_back({&update, &buckets_.members[first], std::min(kUpdateRows, end - first)});
      }
    }
  }
  pool_.run(updates_.size(), [&](Size task, int) {
    const Update& each = updates_[task];
    routines_.add_low_rank(*each.low_rank, {floats(x), x_stride}, {floats(out), out_stride}, each.rows, each.count);
  });
}

}  // namespace hotseat

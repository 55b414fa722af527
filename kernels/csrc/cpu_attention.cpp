// The operations on the KV cache.
#include <stdexcept>

#include "cpu.h"

namespace hotseat {

void Cpu::write_kv(const Cache& cache, Address queries, Size query_stride, Address keys, Size key_stride,
                   Address values, Size value_stride, Size rows, Size heads, Address slots, Address positions,
                   Address table, Size table_rows, Size rotary_dim, Address query_norm, Address key_norm, float eps) {
  check_indices(ints(slots), rows, cache.blocks * kPanel, "cache slot", -1);
  if (rotary_dim) check_indices(ints(positions), rows, table_rows, "position");
  const Size size = cache.head_size;
  auto prepare = [&](float* x, Size count, Address weight, Size row) {
    Norm norm = {floats(weight), nullptr, size, eps, false};
    for (Size i = 0; weight && i < count; i++) routines_.add_norm(norm, x + i * size, nullptr, x + i * size);
    if (rotary_dim) routines_.rope(x, count, size, floats(table) + ints(positions)[row] * rotary_dim, rotary_dim);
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

void Cpu::attention(const Cache& cache, Address queries, Size stride, Size rows, Size heads, Size sequences,
                    Address query_starts, Address context_lens, Address block_starts, Address blocks, Size block_count,
                    float scale, float cap, Size window, bool causal, Address out) {
  Attention op = {{floats(queries), stride}, {floats(out), heads * cache.head_size}, cache, heads / cache.kv_heads,
                  scale, cap, causal && window > 0 ? window : INT32_MAX, causal};
  check_indices(ints(query_starts), sequences + 1, rows + 1, "query row");
  tiles_.clear();
  Size max_blocks = 0;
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
    max_blocks = std::max(max_blocks, end_block - first_block);
    for (Size head = 0; head < cache.kv_heads; head++) {
      for (Size row = 0; row < tokens * op.group; row += kTileRows) {
        Size count = std::min(kTileRows, tokens * op.group - row);
        tiles_.push_back({table, first, length - tokens, length, head, row, count});
      }
    }
  }
  // Padding rows are zeroed. Garbage in them could be subnormal, which would slow down every later kernel.
  std::fill(floats(out) + ints(query_starts)[sequences] * op.out.stride, floats(out) + rows * op.out.stride, 0.f);
  for (auto& scores : scores_) grow_to(scores, kTileRows * max_blocks * kPanel);
  pool_.run(tiles_.size(), [&](Size task, int thread) { routines_.attend(op, tiles_[task], scores_[thread].data()); });
}

}  // namespace hotseat

// The operations on the KV cache.
#include <stdexcept>

#include "cpu.h"

namespace hotseat {

template <class Body>
void Cpu::for_written_rows(const Cache& cache, Address slots, const Rotation& rotation, Size rows, const Body& body) {
  check_indices(ints(slots), rows, cache.blocks * kPanel, "cache slot", -1);
  if (rotation.rotary_dim) check_indices(ints(rotation.positions), rows, rotation.table_rows, "position");
  // Tokens of one block share cache lines, so a thread takes a block's worth at a time.
  pool_.run(ceil_div(rows, kPanel), [&](Size task, int) {
    for (Size row = task * kPanel; row < std::min((task + 1) * kPanel, rows); row++) body(row);
  });
}

void Cpu::rotate(const Rotation& rotation, Size row, float* x, Size heads, Size head_size) {
  if (!rotation.rotary_dim) return;
  const float* angles = floats(rotation.table) + ints(rotation.positions)[row] * rotation.rotary_dim;
  routines_.rope(x, heads, head_size, angles, rotation.rotary_dim, rotation.interleaved);
}

void Cpu::write_kv(const Cache& cache, Address queries, Size query_stride, Address keys, Size key_stride,
                   Address values, Size value_stride, Size rows, Size heads, Address slots, const Rotation& rotation,
                   const HeadNorms& norms) {
  const Size size = cache.head_size;
  auto normalize = [&](float* x, Size count, Address weight) {
    Norm norm = {floats(weight), nullptr, size, norms.eps, false};
    for (Size i = 0; i < count; i++) routines_.add_norm(norm, x + i * size, nullptr, x + i * size);
  };
  for_written_rows(cache, slots, rotation, rows, [&](Size row) {
    float* query = floats(queries) + row * query_stride;
    if (norms.queries) normalize(query, heads, norms.queries);
    rotate(rotation, row, query, heads, size);
    if (!keys || ints(slots)[row] < 0) return;
    float *key = floats(keys) + row * key_stride, *value = floats(values) + row * value_stride;
    if (norms.keys) normalize(key, cache.kv_heads, norms.keys);
    rotate(rotation, row, key, cache.kv_heads, size);
    if (norms.values) normalize(value, cache.kv_heads, 0);
    routines_.write_kv(cache, key, value, ints(slots)[row]);
  });
}

void Cpu::write_latent(const Cache& cache, Address queries, Size query_stride, Address keys, Size key_stride, Size rows,
                       Size heads, Address slots, const Rotation& rotation, Address weight, float eps) {
  const Norm norm = {floats(weight), nullptr, cache.value_size, eps, false};
  for_written_rows(cache, slots, rotation, rows, [&](Size row) {
    rotate(rotation, row, floats(queries) + row * query_stride + cache.value_size, heads, cache.head_size);
    if (ints(slots)[row] < 0) return;
    float* key = floats(keys) + row * key_stride;
    routines_.add_norm(norm, key, nullptr, key);
    rotate(rotation, row, key + cache.value_size, 1, cache.head_size);
    routines_.write_kv(cache, key, nullptr, ints(slots)[row]);
  });
}

void Cpu::attention(const Cache& cache, Address queries, Size stride, Size rows, Size heads, Size sequences,
                    Address query_starts, Address context_lens, Address block_starts, Address blocks, Size block_count,
                    float scale, float cap, Size window, bool causal, bool chunked, Address sinks,
                    Address position_bias, Size reach, Address out) {
  Attention op = {{floats(queries), stride}, {floats(out), heads * cache.value_size}, cache, heads / cache.kv_heads,
                  scale, cap, window > 0 ? window : INT32_MAX, causal, chunked, floats(sinks),
                  floats(position_bias), reach};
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
    Size first_block = first_key(op, length - tokens) / kPanel;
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
  reserve_scratch(kTileRows * max_blocks * kPanel);
  pool_.run(tiles_.size(), [&](Size task, int thread) { routines_.attend(op, tiles_[task], scratch(thread)); });
}

}  // namespace hotseat

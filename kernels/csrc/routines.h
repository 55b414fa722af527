// The single-threaded routines that exist once per instruction set, and their arguments.
// Each computes a piece of the output that no other call touches, in an order that does not depend on
// how the work was cut up. So results are the same for any batch and any number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hotseat {

using Size = std::ptrdiff_t;

// Outputs in one panel of a packed matrix, and also tokens in one block of the KV cache.
constexpr Size kPanel = 16;
// The most rows in a tile. Its 6 x 2 accumulators leave four of AVX2's registers for operands.
constexpr Size kTileRows = 6;

// Inputs that share a scale in an int8 matrix. Their products with 16-bit integers cannot overflow 32 bits.
constexpr Size kGroup = 64;

enum class Type { float32, float16, bfloat16, int8 };
enum class Activation { silu, gelu, gelu_tanh };

// Float32 rows that lie `stride` elements apart.
struct Rows {
  float* data;
  Size stride;
};

// [panels][in][kPanel], with the last panel padded by zeros. For int8 it is [panels][groups] of int8.h's Group.
struct Matrix {
  void* data;
  Type type;
  Size out, in;
};

// Both halves are panels, ready to be multiplied. Keys are [blocks][kv_heads][head_size][tokens].
// Values are [blocks][kv_heads][panels][tokens][kPanel], with head_size rounded up to value_size in whole panels.
struct Cache {
  void *keys, *values;
  Type type;
  Size blocks, kv_heads, head_size, value_size;
};

struct Linear {
  Rows x, out;
  Matrix weight;
  const float* bias;
  // For int8 weights: x as integers, padded to whole groups, and each row's scale.
  const int16_t* whole;
  const float* scales;
};

struct Norm {
  const float *weight, *bias;
  Size width;
  float eps;
  bool centre;
};

struct Attention {
  Rows queries, out;
  Cache cache;
  Size group;  // query heads per KV head
  float scale, cap;
  Size window;  // as good as endless if there is none
  bool causal;
};

// A sequence has tokens * group query rows for each KV head. A tile is up to kTileRows of them.
struct AttentionTile {
  const int32_t* blocks;
  Size first_token;     // the sequence's first row in the step
  Size first_position;  // that token's position in the sequence
  Size context;
  Size kv_head, first_row, rows;
};

struct Routines {
  void (*pack)(const Matrix& packed, const void* source, Size panel);
  void (*embed)(const Matrix& weight, Size id, float* out);
  float (*quantize_row)(const float* x, Size width, int16_t* to);
  void (*linear)(const Linear&, Size first_row, Size end_row, Size first_panel, Size end_panel);
  void (*add_norm)(const Norm&, float* residual, const float* x, float* out);
  void (*activate)(Activation, const float* gate, const float* up, float* out, Size width);
  void (*rope)(float* x, Size heads, Size head_size, const float* angles, Size turned);
  void (*write_kv)(const Cache&, const float* keys, const float* values, Size slot);
  // `scores` has room for kTileRows times the blocks that the tile sees.
  void (*attend)(const Attention&, const AttentionTile&, float* scores);
};

extern const Routines portable_routines, avx2_routines;

}  // namespace hotseat

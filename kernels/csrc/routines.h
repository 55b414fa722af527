// The single-threaded routines that exist once per instruction set, and their arguments.
// Each computes a piece of the output that no other call touches, in an order that does not depend on
// how the work was cut up. So results are the same for any batch and any number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hotseat {

using Size = std::ptrdiff_t;

// A packed matrix is a list of panels, each with the weights of this many outputs. It is also the KV block size.
constexpr Size kPanel = 16;
// The most rows in a tile. Its 6 x 2 accumulators leave four of AVX2's registers for operands.
constexpr Size kTileRows = 6;

// Inputs that share a scale in an int8 matrix. Their products with 16-bit integers cannot overflow 32 bits.
constexpr Size kGroup = 64;

// A span is the run of inputs for which a checkpoint's quantized matrix stores one scale. A longer quantization group
// is cut into several spans, so that integer sums cannot overflow.
constexpr Size kMinSpan = 32, kMaxSpan = 128;
constexpr Size kMaxRank = 512;

// int8 is Hotseat's own quantization, which int8.h reads. The rest are checkpoints' formats, which quantized.h reads:
// nibbles is int4, bytes is int8 and float8 is FP8 E4M3.
enum class Type { float32, float16, bfloat16, int8, nibbles, bytes, float8 };
enum class Activation { silu, gelu, gelu_tanh };

// These are static so that each instruction set has its own copy. routines.cpp says why.
static inline Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
static inline bool has_spans(Type type) { return type > Type::int8; }
// The number of elements in a row of quantized activations, padding included.
static inline Size quantized_width(Size in) { return ceil_div(in, kGroup) * kGroup; }

// Float32 rows that lie `stride` elements apart.
struct Rows {
  float* data;
  Size stride;
};

// [panels][in][kPanel], with the last panel padded by zeros. int8.h and quantized.h have panels of their own.
struct Matrix {
  void* data;
  Type type;
  Size out, in, panel_bytes;
  Size span;             // neighbouring inputs that share a scale
  const int32_t* order;  // if set, column k is for the input order[k]
};

// The rows of a matrix as hotseat_kernels.quantized lays them out. `zeros` may be null.
struct Quantized {
  const uint8_t *values, *zeros;
  const float* scales;
  Size group;
};

// Both matrices are of one float type.
struct LowRank {
  Size start;
  Matrix down, up;
};

// Keys and values are stored as panels, ready to be multiplied.
// Keys are [blocks][kv_heads][head_size][tokens].
// Values are [blocks][kv_heads][panels][tokens][kPanel], with head_size rounded up to value_size in whole panels.
struct Cache {
  void *keys, *values;
  Type type;
  Size blocks, kv_heads, head_size, value_size;
};

// Describes a run of quantized activations. The sum of the integers is needed to apply a weight's zero point.
struct QuantParams {
  float scale;
  int32_t sum;
};

struct Linear {
  Rows x, out;
  Matrix weight;
  const float* bias;
  // For integer weights, quantize_row fills these in. x_params has an entry per row for Type::int8, else per span.
  int16_t* quantized_x;
  QuantParams* x_params;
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
  Size window;  // INT32_MAX if the layer has no sliding window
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
  void (*pack_quantized)(const Matrix& packed, const Quantized& source, Size panel);
  void (*embed)(const Matrix& weight, Size id, float* out);
  void (*quantize_row)(const Linear&, Size row, const float* x);
  void (*linear)(const Linear&, Size first_row, Size end_row, Size first_panel, Size end_panel);
  void (*add_low_rank)(const LowRank&, Rows x, Rows out, const int32_t* rows, Size count);
  void (*add_scaled)(float* to, const float* x, float scale, Size width);
  void (*add_norm)(const Norm&, float* residual, const float* x, float* out);
  void (*activate)(Activation, const float* gate, const float* up, float* out, Size width);
  void (*rope)(float* x, Size heads, Size head_size, const float* angles, Size rotary_dim);
  void (*write_kv)(const Cache&, const float* keys, const float* values, Size slot);
  // `scores` has room for kTileRows times the blocks that the tile sees.
  void (*attend)(const Attention&, const AttentionTile&, float* scores);
};

extern const Routines portable_routines, avx2_routines;

}  // namespace hotseat

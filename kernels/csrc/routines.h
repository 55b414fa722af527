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
// Activations that share a scale when an int16 matrix multiplies them.
constexpr Size kInt16Span = 256;

// A span is the run of inputs for which a checkpoint's quantized matrix stores one scale. A longer quantization group
// is cut into several spans, so that integer sums cannot overflow.
constexpr Size kMinSpan = 32, kMaxSpan = 128;
constexpr Size kMaxRank = 512;

// The columns of a recurrent state that one task works on. With 128 keys they take 16 KiB, and stay in the L1 cache.
constexpr Size kStateColumns = 32;
// The channels in one task of a convolution.
constexpr Size kConvolutionChannels = 512;

// int16 and int8 are Hotseat's own, and each has its header. The rest are checkpoints' formats. quantized.h reads
// nibbles (int4), bytes (int8), offset_bytes (int8 with zero points) and float8 (E4M3), and fp4.h reads the last two.
enum class Type { float32, float16, bfloat16, int16, int8, nibbles, bytes, offset_bytes, float8, nvfp4, mxfp4 };
enum class Activation { silu, gelu, gelu_tanh, relu2, sigmoid, identity, clamped_swiglu };

// These are static so that each instruction set has its own copy. routines.cpp says why.
static inline Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
static inline bool has_spans(Type type) { return type > Type::int8; }
static inline bool is_fp4(Type type) { return type > Type::float8; }
// The number of elements in a row of quantized activations, padding included.
static inline Size quantized_width(Size in) { return ceil_div(in, kGroup) * kGroup; }

// Float32 rows that lie `stride` elements apart.
struct Rows {
  float* data;
  Size stride;
};

// Float32 [rows][heads][size], of which only the last dimension is contiguous.
struct Heads {
  float* data;
  Size row_stride, head_stride;
};

static inline float* head_of(const Heads& x, Size row, Size head) {
  return x.data + row * x.row_stride + head * x.head_stride;
}

// [panels][in][kPanel], with the last panel padded by zeros. Each quantized type has panels of its own.
struct Matrix {
  void* data;
  Type type;
  Size out, in, panel_bytes;
  Size span;             // neighbouring inputs that share a scale
  const int32_t* order;  // if set, column k is for the input order[k]
};

// The rows of a matrix as hotseat_kernels.quantized lays them out. `zeros` and `row_scales` may be null.
struct Quantized {
  const uint8_t* values;
  const void* scales;  // bytes for FP4, and otherwise float32
  const int16_t* zeros;
  const float* row_scales;
  Size group;
};

// Both matrices are of one float type.
struct LowRank {
  Size start;
  Matrix down, up;
};

// Keys and values are stored as panels, ready to be multiplied.
// Keys are [blocks][kv_heads][head_size][tokens].
// Values are [blocks][kv_heads][panels][tokens][kPanel], with value_size rounded up to whole panels.
// In a latent cache `values` is null, and a value is the first value_size elements of its key.
struct Cache {
  void *keys, *values;
  Type type;
  Size blocks, kv_heads, head_size, value_size;
};

// Describes a run of quantized activations. The sum of the integers is needed to apply a weight's zero point.
// For an int16 matrix, `sum` has the run's `cross_products` instead.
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
  const float *weight, *bias;  // either may be null
  Size width;
  float eps;
  bool centre;
};

struct Attention {
  Rows queries, out;
  Cache cache;
  Size group;  // query heads per KV head
  float scale, cap;
  Size window;  // INT32_MAX if the layer has no window
  bool causal, chunked;
  const float* sinks;  // null, or a score for each query head
  const float* position_bias;  // null, or [query heads][2 * reach + 1]
  Size reach;
};

// The position of the earliest key that the query at `position` sees.
static inline Size first_key(const Attention& op, Size position) {
  if (position < op.window) return 0;
  return op.chunked ? position - position % op.window : position + 1 - op.window;
}

// A sequence has tokens * group query rows for each KV head. A tile is up to kTileRows of them.
struct AttentionTile {
  const int32_t* blocks;
  Size first_token;     // the sequence's first row in the step
  Size first_position;  // that token's position in the sequence
  Size context;
  Size kv_head, first_row, rows;
};

// Inputs are [slots][width - 1][channels]. Matrices are [slots][heads][tiles][key_size][columns], where a tile has
// kStateColumns of the value_size columns, and the last has those that are left.
struct States {
  float *inputs, *matrices;
  Size slots, channels, width, heads, key_size, value_size;
};

// A sequence's rows in a step, and the slot of the state before them, or -1 for zeros.
struct SequenceRows {
  Size first, end, source;
};

struct Convolution {
  Rows x, out;
  const float *weight, *bias;
  States states;
  const int32_t* targets;
};

// What one token does to one head's state: it multiplies it by `decay`, and adds a value times `strength`.
struct StateUpdate {
  float decay, strength;
};

struct Recurrence {
  const float* queries_and_keys;  // [key heads][rows][2][key_size], already scaled
  const StateUpdate* updates;     // [heads][rows]
  Heads values, out;
  Size rows;
  Size group;         // heads per key head
  bool delta;         // the gated delta rule, and not Mamba-2
  const float* skip;  // null, or a factor for each head
  States states;
  const int32_t* targets;
};

struct Routines {
  void (*pack)(const Matrix& packed, const void* source, Size panel);
  void (*pack_quantized)(const Matrix& packed, const Quantized& source, Size panel);
  void (*embed)(const Matrix& weight, Size id, float* out);
  void (*quantize_row)(const Linear&, Size row, const float* x);
  void (*linear)(const Linear&, Size first_row, Size end_row, Size first_panel, Size end_panel);
  void (*add_low_rank)(const LowRank&, Rows x, Rows out, const int32_t* rows, Size count);
  // `y` may be null, and `out` may be `x`.
  void (*combine)(const float* x, float x_scale, const float* y, float y_scale, float* out, Size width);
  void (*add_norm)(const Norm&, float* residual, const float* x, float* out);
  void (*activate)(Activation, float limit, const float* gate, const float* up, float* out, Size width);
  void (*rope)(float* x, Size heads, Size head_size, const float* angles, Size rotary_dim, bool interleaved);
  void (*write_kv)(const Cache&, const float* keys, const float* values, Size slot);
  // `scores` has room for kTileRows times the blocks that the tile sees.
  void (*attend)(const Attention&, const AttentionTile&, float* scores);
  // `scratch` has room for width - 1 rows of kConvolutionChannels.
  void (*convolve)(const Convolution&, const SequenceRows&, Size first_channel, float* scratch);
  // `scratch` has room for key_size rows of kStateColumns.
  void (*recur)(const Recurrence&, const SequenceRows&, Size head, Size first_column, float* scratch);
};

extern const Routines portable_routines, avx2_routines;

// The panels in a tile of AVX-512. Its 6 x 4 accumulators leave eight registers for operands.
constexpr Size kWidePanels = 4;
// With a single tile of rows, memory sets the pace, and wider vectors gain nothing.
static inline bool suits_avx512(const Matrix& weight, Size rows) { return rows > kTileRows && !has_spans(weight.type); }
// These take the places of two of avx2_routines, and give the same bits.
void avx512_linear(const Linear&, Size first_row, Size end_row, Size first_panel, Size end_panel);
void avx512_recur(const Recurrence&, const SequenceRows&, Size head, Size first_column, float* scratch);

}  // namespace hotseat

// The operations that Python calls. Each checks the indices that it is given, and cuts its work into the pool's tasks.
//
// Tensors arrive as plain addresses, which addresses.py has checked. That costs a fraction of a DLPack
// exchange, and the module links no libtorch. One thread at a time may call it.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "pool.h"
#include "routines.h"

namespace hotseat {

using Address = uintptr_t;

inline float* floats(Address address) { return reinterpret_cast<float*>(address); }
inline const int32_t* ints(Address address) { return reinterpret_cast<const int32_t*>(address); }

inline float sigmoid(float x) { return 1.f / (1.f + std::exp(-x)); }

void check_indices(const int32_t* indices, Size count, Size limit, const char* what, Size min_index = 0);

// Scratch space never shrinks, so a step like the last one allocates nothing.
template <class T>
T* grow_to(std::vector<T>& scratch, Size size) {
  if (Size(scratch.size()) < size) scratch.resize(size);
  return scratch.data();
}

// Experts and Adapters hold shared pointers, since each tape of recorded calls keeps a copy of their arguments.
struct Experts {
  std::shared_ptr<const std::vector<Matrix>> matrices;
};
struct Adapters {
  std::shared_ptr<const std::vector<std::vector<LowRank>>> updates;
};

// The settings of hotseat_kernels.interface.Mixture. An address is 0 where that has None.
struct Mixture {
  Experts up, down;
  Activation activation;
  Size top_k;
  bool renormalize, gated;
  float limit;
  Address up_bias, down_bias;
  bool sigmoid;
  Address choice_bias;
  Size groups, top_groups;
  Address scales;
  bool weights_inputs;
};

// RoPE. With a rotary_dim of 0, nothing is rotated.
struct Rotation {
  Address positions, table;
  Size table_rows, rotary_dim;
  bool interleaved;
};

// The RMSNorms of heads. Queries and keys have one if they have a weight.
struct HeadNorms {
  Address queries, keys;
  float eps;
  bool values;
};

struct StateSlots {
  Size rows, sequences;
  Address query_starts, sources, targets;
};

// The settings of hotseat_kernels.interface.Recurrence.
struct RecurrenceRule {
  Address rates, step_bias;
  float min_step, max_step;
  Address skip;
};

// A counting sort of indices by key. The indices with key k are members[starts[k]] up to members[starts[k + 1]].
struct Buckets {
  std::vector<int32_t> starts, members;

  // Keys are below `limit`. An index with a negative key is left out.
  void fill(const int32_t* keys, Size count, Size limit);
};

class Cpu {
 public:
  // `portable` forces the code for any CPU, and without `avx512` the widest code is AVX2.
  Cpu(int threads, bool portable, bool avx512);

  const char* instruction_set() const { return instruction_set_; }

  // cpu.cpp
  void take(Address x, Size stride, Size rows, Size width, Address indices, Size count, Address out);
  void add_norm(Address residual, Size residual_stride, Address x, Size x_stride, Size rows, Size width,
                Address weight, Address bias, float eps, bool centre, Address out);
  void activate(Address x, Size stride, Size rows, Size width, Activation kind, bool gated, Address out);
  void gate(Address gate, Size gate_stride, Size gate_width, Address x, Size x_stride, Size rows, Size width,
            Activation kind, Address out);
  void combine(Address x, Size x_stride, float x_scale, Address y, Size y_stride, float y_scale, Size rows, Size width,
               Address out);
  void group_norm(Address x, Size stride, Size rows, Size width, Address weight, Size group, float eps, Address out);

  // cpu_linear.cpp
  void pack(const Matrix& packed, Address source);
  void pack_quantized(const Matrix& packed, Address values, Address scales, Address zeros, Address row_scales,
                      Size group);
  void embed(const Matrix& weight, Address ids, Size rows, float scale, Address out);
  void linear(const Matrix& weight, Address x, Size stride, Size rows, Address bias, Address out);
  void linear_by_head(const Experts& weights, const Heads& x, Size rows, Size size, Address out);

  // cpu_low_rank.cpp
  void add_low_rank(const Adapters& adapters, Address out, Size out_stride, Size out_width, Address x, Size x_stride,
                    Size x_width, Size rows, Address choices, Size count);

  // cpu_experts.cpp
  void mix_experts(const Mixture& mixture, Address x, Size x_stride, Address scores, Size score_stride, Size rows,
                   Address out);

  // cpu_attention.cpp
  void write_kv(const Cache& cache, Address queries, Size query_stride, Address keys, Size key_stride, Address values,
                Size value_stride, Size rows, Size heads, Address slots, const Rotation& rotation,
                const HeadNorms& norms);
  void write_latent(const Cache& cache, Address queries, Size query_stride, Address keys, Size key_stride, Size rows,
                    Size heads, Address slots, const Rotation& rotation, Address weight, float eps);
  void attention(const Cache& cache, Address queries, Size stride, Size rows, Size heads, Size sequences,
                 Address query_starts, Address context_lens, Address block_starts, Address blocks, Size block_count,
                 float scale, float cap, Size window, bool causal, bool chunked, Address sinks,
                 Address position_bias, Size reach, Address out);

  // cpu_recurrent.cpp
  void convolve(const States& states, const StateSlots& slots, Address x, Size stride, Address weight, Address bias,
                Address out);
  void recur(const States& states, const StateSlots& slots, const RecurrenceRule& rule, const Heads& queries,
             const Heads& keys, const Heads& values, Size key_heads, Address steps, Size step_stride, Address betas,
             Size beta_stride, Address out);

 private:
  // The least work in a task. Fewer elements are done sooner than another thread could start on them.
  static constexpr Size kTaskElements = 4096;

  // One of several matmuls that run as a single job of the pool. The caller sets `op` and `rows`.
  struct Matmul {
    Linear op;
    Size rows;
    Size first_row, first_task;
    Size band, group;  // the rows and the panels of one task
    float* reordered;
  };

  // One task of add_low_rank: some of an adapter's rows, and one of its updates.
  struct Update {
    const LowRank* low_rank;
    const int32_t* rows;
    Size count;
  };

  template <class Body>
  void for_rows(Size rows, Size width, const Body& body) {
    Size each = ceil_div(kTaskElements, std::max<Size>(width, 1));
    pool_.run(ceil_div(rows, each), [&](Size task, int) {
      for (Size row = task * each; row < std::min((task + 1) * each, rows); row++) body(row);
    });
  }

  // prepare_inputs and multiply work on matmuls_, whose matrices all have the same shape.
  void prepare_inputs();
  void multiply();
  void apply_experts(const Experts& experts, Address biases, Size first, Size end, float* x, float* out);

  // Checks the slots and positions, and calls body(row) for each row.
  template <class Body>
  void for_written_rows(const Cache& cache, Address slots, const Rotation& rotation, Size rows, const Body& body);
  void rotate(const Rotation& rotation, Size row, float* x, Size heads, Size head_size);

  // Checks the slots, lists the sequences that have rows in sequences_, and zeroes the output's padding rows.
  void find_sequences(const States& states, const StateSlots& slots, Rows out);

  // Makes room for `size` floats in each thread's scratch space, which starts on a cache line.
  void reserve_scratch(Size size);
  float* scratch(int thread);

  Routines routines_ = portable_routines;
  const char* instruction_set_ = "portable";
  bool avx512_ = false;
  Pool pool_;

  std::vector<Matmul> matmuls_;
  std::vector<float> reordered_;
  std::vector<int16_t> quantized_x_;
  std::vector<QuantParams> x_params_;

  Buckets buckets_;
  std::vector<Update> updates_;
  std::vector<int32_t> expert_ids_;
  std::vector<float> ratings_, routing_weights_, gathered_, gates_, hidden_;

  std::vector<AttentionTile> tiles_;

  std::vector<SequenceRows> sequences_;
  std::vector<float> queries_and_keys_;
  std::vector<StateUpdate> state_updates_;

  std::vector<std::vector<float>> scratch_;  // one for each thread
};

}  // namespace hotseat

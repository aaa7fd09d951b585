// The gated delta net: attention whose memory is one matrix S for each value head, in f32. For each token:
//  1. Every channel of q, k and v goes through a causal filter of kFilterTaps taps, and then SiLU.
//  2. q and k are divided by their lengths, and q also by sqrt(key_dim).
//  3. With beta = sigmoid(b) and decay = exp(-exp(A_log) * softplus(a + dt_bias)):
//     S = decay * S;  d = beta * (v - S^T k);  S += k d^T;  o = S^T q.
//  4. o gets an RMSNorm, and is multiplied by SiLU(z).
//
// S cannot be rewound, so drafts never reach the stored one. A state also has a ring of its latest inputs, which the
// filter needs anyway. The next step folds in from there the drafts that were kept: see `StateUse::replayed`.
#pragma once

#include <cmath>
#include <cstddef>

#include "base/arithmetic.h"
#include "device/batch.h"

namespace tailrace {

class Vector;

inline constexpr int kFilterTaps = 4;
/// A device may leave this many tokens in a ring, and so write its matrices less often.
inline constexpr int kMostDeferred = 3;
/// Under the root of a query's or key's length.
inline constexpr float kLengthEpsilon = 1e-6F;

/// One rank's heads. Value head j reads key head j / `group`.
struct DeltaNetShape {
  int key_heads = 0;
  int group = 1;
  int key_dim = 0;
  int value_dim = 0;

  TAILRACE_HOST_DEVICE int value_heads() const { return key_heads * group; }
  /// Those that are filtered: all the queries, then the keys, then the values.
  TAILRACE_HOST_DEVICE int channels() const { return 2 * key_heads * key_dim + output_width(); }
  TAILRACE_HOST_DEVICE int output_width() const { return value_heads() * value_dim; }
};

/// A pool of equal states. Each has, for every layer, its matrices in the device's own order, then its ring, and then
/// for each head a count of the tokens in its matrix, which only a device that defers any keeps.
struct StatePool {
  DeltaNetShape shape;
  int layers = 0;
  /// Of the rings, which hold rows as the op is given them.
  DType activation_type = DType::f32;
  /// The most that one step verifies.
  int drafts = 0;
  std::byte* memory = nullptr;

  /// Token t's inputs are row t % ring_rows(). A step reads those of the last step's drafts while it writes its own.
  TAILRACE_HOST_DEVICE int ring_rows() const { return most_replayed() + drafts + kFilterTaps + 1; }
  TAILRACE_HOST_DEVICE int most_replayed() const { return drafts > kMostDeferred ? drafts : kMostDeferred; }
  /// The channels, then b for each value head, then a.
  TAILRACE_HOST_DEVICE int ring_columns() const { return shape.channels() + 2 * shape.value_heads(); }
  TAILRACE_HOST_DEVICE int ring_width() const { return round_up(ring_columns(), 8); }
  TAILRACE_HOST_DEVICE std::size_t matrices_bytes() const {
    return sizeof(float) * shape.output_width() * shape.key_dim;
  }
  TAILRACE_HOST_DEVICE std::size_t layer_bytes() const {
    return round_up(matrices_bytes() + ring_bytes() + sizeof(int) * shape.value_heads(), 256);
  }
  std::size_t state_bytes() const { return layer_bytes() * layers; }

  TAILRACE_HOST_DEVICE float* matrix(int state, int layer, int head) const {
    return reinterpret_cast<float*>(start(state, layer)) +
           static_cast<std::size_t>(head) * shape.key_dim * shape.value_dim;
  }
  template <typename Value>
  TAILRACE_HOST_DEVICE Value* ring_row(int state, int layer, int token) const {
    return reinterpret_cast<Value*>(start(state, layer) + matrices_bytes()) +
           static_cast<std::size_t>(token % ring_rows()) * ring_width();
  }
  TAILRACE_HOST_DEVICE int& folded_tokens(int state, int layer, int head) const {
    return reinterpret_cast<int*>(start(state, layer) + matrices_bytes() + ring_bytes())[head];
  }

 private:
  TAILRACE_HOST_DEVICE std::size_t ring_bytes() const {
    return std::size_t{activation_type == DType::f32 ? 4U : 2U} * ring_rows() * ring_width();
  }
  TAILRACE_HOST_DEVICE std::byte* start(int state, int layer) const {
    return memory + (static_cast<std::size_t>(state) * layers + layer) * layer_bytes();
  }
};

/// One layer's part in the pool, and its small weights. Every rank has those whole, and so are the rows of gates.
struct DeltaNetLayer {
  int layer = 0;
  /// This rank's first, and all the ranks'.
  int first_key_head = 0;
  int all_key_heads = 0;
  /// False: a row of gates has every b, then every a. True: it has each key head's b and a together.
  bool gates_by_key_head = false;
  /// [channels, kFilterTaps], the newest tap last.
  const Vector* filter = nullptr;
  /// One for each value head.
  const Vector* a_log = nullptr;
  const Vector* dt_bias = nullptr;
  /// [value_dim].
  const Vector* norm = nullptr;
  float epsilon = 0;

  /// Among all the ranks', for one of this rank's.
  TAILRACE_HOST_DEVICE int whole_head(const DeltaNetShape& shape, int head) const {
    return first_key_head * shape.group + head;
  }
  TAILRACE_HOST_DEVICE int whole_channel(const DeltaNetShape& shape, int channel) const {
    const int own_keys = shape.key_heads * shape.key_dim;
    const int others_keys = all_key_heads * shape.key_dim - own_keys;
    if (channel >= 2 * own_keys) return channel + 2 * others_keys + whole_head(shape, 0) * shape.value_dim;
    return channel + (channel >= own_keys ? others_keys : 0) + first_key_head * shape.key_dim;
  }
  /// The column of a row of gates for entry `index` after a ring's channels.
  TAILRACE_HOST_DEVICE int gate_column(const DeltaNetShape& shape, int index) const {
    const int head = whole_head(shape, index % shape.value_heads());
    const int is_a = index / shape.value_heads();
    return gates_by_key_head ? head + (head / shape.group + is_a) * shape.group
                             : head + is_a * all_key_heads * shape.group;
  }
};

/// A sequence's inputs by token, from the step's rows or from its source's ring.
template <typename Value>
struct DeltaNetInputs {
  const Rows& qkvz;
  const Rows& gates;
  const StatePool& pool;
  const DeltaNetLayer& layer;
  const BatchSequence& sequence;

  TAILRACE_HOST_DEVICE int start() const { return sequence.length - sequence.rows; }
  TAILRACE_HOST_DEVICE std::size_t row_of(int token) const { return sequence.first_row + token - start(); }
  /// The first token to go through, and whether one is in the source's matrices already.
  TAILRACE_HOST_DEVICE int first() const {
    return start() - (sequence.states.replayed > 0 ? sequence.states.replayed : 0);
  }
  TAILRACE_HOST_DEVICE bool is_folded(int token) const {
    return token == start() && token > 0 && sequence.states.replayed < 0;
  }

  /// A token's channels. Null before the first token, where they count as zero.
  TAILRACE_HOST_DEVICE const Value* channels(int token) const {
    if (token < 0) return nullptr;
    if (token < start()) return pool.ring_row<Value>(sequence.states.source, layer.layer, token);
    return static_cast<const Value*>(qkvz.data) + row_of(token) * qkvz.width;
  }

  /// `column` is as in a ring's row.
  TAILRACE_HOST_DEVICE Value at(int token, int column) const {
    const int gate = column - pool.shape.channels();
    if (token < start() || gate < 0) return channels(token)[column];
    return static_cast<const Value*>(gates.data)[row_of(token) * gates.width + layer.gate_column(pool.shape, gate)];
  }

  /// Writes one column of the tokens from `first` to `end` to a state's ring, unless they are there already.
  TAILRACE_HOST_DEVICE void save(int state, int first, int end, int column) const {
    const int least = state == sequence.states.source ? start() : 0;
    for (int token = first > least ? first : least; token < end; ++token) {
      pool.ring_row<Value>(state, layer.layer, token)[column] = at(token, column);
    }
  }

  /// What the next step may need, and what each snapshot does.
  TAILRACE_HOST_DEVICE void save_all(bool decodes, int column) const {
    const StateUse& use = sequence.states;
    for (const Snapshot& snapshot : use.snapshots) {
      if (snapshot.tokens > 0) save(snapshot.state, snapshot.tokens - kFilterTaps, snapshot.tokens, column);
    }
    save(use.state, (decodes ? start() + 1 : sequence.length) - kFilterTaps, sequence.length, column);
  }
};

TAILRACE_HOST_DEVICE inline float silu(float x) { return x / (1 + expf(-x)); }
TAILRACE_HOST_DEVICE inline float delta_beta(float b) { return 1 / (1 + expf(-b)); }
TAILRACE_HOST_DEVICE inline float delta_log_decay(float a, float a_log, float dt_bias) {
  const float x = a + dt_bias;
  return -expf(a_log) * (x > 20 ? x : log1pf(expf(x)));
}
TAILRACE_HOST_DEVICE inline float delta_decay(float a, float a_log, float dt_bias) {
  return expf(delta_log_decay(a, a_log, dt_bias));
}

}  // namespace tailrace

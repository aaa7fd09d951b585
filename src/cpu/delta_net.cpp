#include "cpu/delta_net.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/memory.h"
#include "cpu/weights.h"

// The lanes are outputs, and nothing is fused, so every copy gives the same bits.
#ifdef __x86_64__
#define TAILRACE_EACH_WIDTH_OF_VECTOR [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define TAILRACE_EACH_WIDTH_OF_VECTOR
#endif

namespace tailrace::cpu {
namespace {

using Inputs = DeltaNetInputs<float>;

/// The columns of S that stay in registers while its rows go by.
constexpr int kStripColumns = 32;

template <int kColumns>
[[gnu::always_inline]] inline void step_strip(float* __restrict matrix, const DeltaNetShape& shape, const float* query,
                                              const float* key, float beta, float decay, float* __restrict values) {
  const std::ptrdiff_t pitch = shape.value_dim;
  float delta[kColumns] = {};    // NOLINT(modernize-avoid-c-arrays)
  float outputs[kColumns] = {};  // NOLINT(modernize-avoid-c-arrays)
  for (int row = 0; row < shape.key_dim; ++row) {
#pragma GCC unroll 32
    for (int i = 0; i < kColumns; ++i) delta[i] += matrix[row * pitch + i] * key[row];
  }
  for (int i = 0; i < kColumns; ++i) delta[i] = beta * (values[i] - decay * delta[i]);
  for (int row = 0; row < shape.key_dim; ++row) {
#pragma GCC unroll 32
    for (int i = 0; i < kColumns; ++i) {
      const float entry = decay * matrix[row * pitch + i] + key[row] * delta[i];
      matrix[row * pitch + i] = entry;
      outputs[i] += entry * query[row];
    }
  }
  std::copy_n(outputs, kColumns, values);
}

/// Takes one token into S, whose rows are the key's dimensions. The output replaces `values`.
TAILRACE_EACH_WIDTH_OF_VECTOR void step_matrix(float* matrix, const DeltaNetShape& shape, const float* query,
                                               const float* key, float beta, float decay, float* values) {
  int column = 0;
  for (; column + kStripColumns <= shape.value_dim; column += kStripColumns) {
    step_strip<kStripColumns>(matrix + column, shape, query, key, beta, decay, values + column);
  }
  for (; column < shape.value_dim; ++column)
    step_strip<1>(matrix + column, shape, query, key, beta, decay, values + column);
}

void filter_channels(const Inputs& inputs, int token, int first_channel, std::span<float> values) {
  const float* taps = values_of(*inputs.layer.filter) +
                      std::ptrdiff_t{kFilterTaps} * inputs.layer.whole_channel(inputs.pool.shape, first_channel);
  std::ranges::fill(values, 0.0F);
  for (int tap = 0; tap < kFilterTaps; ++tap) {
    const float* channels = inputs.channels(token + 1 + tap - kFilterTaps);
    for (std::size_t i = 0; channels != nullptr && i < values.size(); ++i) {
      values[i] += taps[i * kFilterTaps + tap] * channels[first_channel + i];
    }
  }
  for (float& value : values) value = silu(value);
}

float squares_of(std::span<const float> values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
}

void scale_to_length(std::span<float> values, float length) {
  const float scale = length / std::sqrt(squares_of(values) + kLengthEpsilon);
  for (float& value : values) value *= scale;
}

void write_gated(const Inputs& inputs, int token, int head, std::span<const float> values, const Rows& output) {
  const std::size_t column = head * values.size();
  const float* z = inputs.channels(token) + inputs.pool.shape.channels() + column;
  const float* weights = values_of(*inputs.layer.norm);
  const float scale = 1 / std::sqrt(squares_of(values) / static_cast<float>(values.size()) + inputs.layer.epsilon);
  float* result = row_of(output, static_cast<int>(inputs.row_of(token))) + column;
  for (std::size_t i = 0; i < values.size(); ++i) result[i] = values[i] * scale * weights[i] * silu(z[i]);
}

void run_head(const Inputs& inputs, bool decodes, int head, const Rows& output) {
  const StatePool& states = inputs.pool;
  const DeltaNetShape& shape = states.shape;
  const DeltaNetLayer& layer = inputs.layer;
  const StateUse& use = inputs.sequence.states;
  const std::size_t size = static_cast<std::size_t>(shape.key_dim) * shape.value_dim;
  thread_local std::vector<float> scratch;
  scratch.resize(size + std::size_t{2} * shape.key_dim + shape.value_dim);
  const std::span query = std::span(scratch).subspan(size, shape.key_dim);
  const std::span key = std::span(scratch).subspan(size + shape.key_dim, shape.key_dim);
  const std::span values = std::span(scratch).last(shape.value_dim);

  float* matrix = states.matrix(use.state, layer.layer, head);
  if (inputs.start() == 0) {
    std::fill_n(matrix, size, 0.0F);
  } else if (use.source != use.state) {
    std::copy_n(states.matrix(use.source, layer.layer, head), size, matrix);
  }
  const int keys = shape.key_heads * shape.key_dim;
  const int whole_head = layer.whole_head(shape, head);
  for (int token = inputs.first(); token < inputs.sequence.length; ++token) {
    if (decodes && token == inputs.start() + 1) matrix = std::copy_n(matrix, size, scratch.data()) - size;
    filter_channels(inputs, token, head / shape.group * shape.key_dim, query);
    filter_channels(inputs, token, keys + head / shape.group * shape.key_dim, key);
    filter_channels(inputs, token, 2 * keys + head * shape.value_dim, values);
    scale_to_length(query, 1 / std::sqrt(static_cast<float>(shape.key_dim)));
    scale_to_length(key, 1);
    const float beta = delta_beta(inputs.at(token, shape.channels() + head));
    const float decay = delta_decay(inputs.at(token, shape.channels() + shape.value_heads() + head),
                                    values_of(*layer.a_log)[whole_head], values_of(*layer.dt_bias)[whole_head]);
    const bool is_folded = inputs.is_folded(token);
    step_matrix(matrix, shape, query.data(), key.data(), is_folded ? 0 : beta, is_folded ? 1 : decay, values.data());
    if (token >= inputs.start()) write_gated(inputs, token, head, values, output);
    for (const Snapshot& snapshot : use.snapshots) {
      if (snapshot.tokens == token + 1) std::copy_n(matrix, size, states.matrix(snapshot.state, layer.layer, head));
    }
  }
}

}  // namespace

void run_delta_net(ThreadPool& pool, const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                   const DeltaNetLayer& layer, const Rows& output) {
  const int heads = states.shape.value_heads();
  pool.for_each(batch.sequence_count * heads, [&](int task, int /*thread*/) {
    // Prompts come last, and take longest.
    const int index = batch.sequence_count - 1 - task / heads;
    const BatchSequence& sequence = batch.sequences[index];
    if (sequence.length == 0) return;
    run_head({qkvz, gates, states, layer, sequence}, index < batch.decode_count, task % heads, output);
  });
  pool.for_each(batch.sequence_count, [&](int index, int /*thread*/) {
    const BatchSequence& sequence = batch.sequences[index];
    if (sequence.length == 0) {
      std::fill_n(row_of(output, sequence.first_row), sequence.rows * output.width, 0.0F);
      return;
    }
    const Inputs inputs{qkvz, gates, states, layer, sequence};
    for (int column = 0; column < states.ring_columns(); ++column) inputs.save_all(index < batch.decode_count, column);
  });
}

}  // namespace tailrace::cpu

#include "cpu/wide_attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/rope.h"

namespace tailrace::cpu {
namespace {

/// Without `weights`, by ones.
void normalize_wide_head(float* head, int size, const Vector* weights, float epsilon) {
  double squares = 0;
  for (int i = 0; i < size; ++i) squares += static_cast<double>(head[i]) * head[i];
  const auto scale = static_cast<float>(1 / std::sqrt(squares / size + epsilon));
  for (int i = 0; i < size; ++i) head[i] = head[i] * scale * (weights == nullptr ? 1 : values_of(*weights)[i]);
}

/// Some of a sequence's queries for one KV head, which count row by row, and within a row head by head.
struct WideRun {
  int sequence = 0;
  int first = 0;
  int count = 0;
};

}  // namespace

void HostWideOps::attend(const Rows& qkv, const Batch& batch, KvCache& cache, const WideLayer& layer, const Rope& rope,
                         const Rows& output) {
  const auto& pages = static_cast<const PagePool&>(cache);
  const int size = layer.key_dim;
  const bool has_values = qkv.width > (layer.query_heads + layer.kv_heads) * size;
  pool_.for_each(batch.row_count, [&](int row, int thread) {
    const BatchSequence& sequence = batch.sequences[batch.rows[row].sequence];
    if (sequence.length == 0) return;
    std::vector<float> cos_sin(rope.dimensions);
    compute_cos_sin(rope, batch, row, cos_sin.data());
    const auto head_at = [&](std::ptrdiff_t head) { return row_of(qkv, row) + head * size; };
    const auto prepare = [&](float* head, const Vector* norm) {
      if (norm != nullptr) normalize_wide_head(head, size, norm, rope.norms.epsilon);
      rotate_head(rope, cos_sin.data(), head);
    };
    for (int head = 0; head < layer.query_heads; ++head) prepare(head_at(head), rope.norms.query);
    std::vector<float> value(size);
    for (int head = 0; head < layer.kv_heads; ++head) {
      float* key = head_at(layer.query_heads + head);
      std::copy_n(has_values ? head_at(layer.query_heads + layer.kv_heads + head) : key, size, value.data());
      if (rope.norms.values) normalize_wide_head(value.data(), size, nullptr, rope.norms.epsilon);
      prepare(key, rope.norms.key);
      store({pages, batch, sequence, layer, head}, token_index(sequence, row), key, value.data(), thread);
    }
  });
  attend_cached(qkv, batch, pages, layer, output);
}

void HostWideOps::write_latents(const Rows& latents, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                                const Rope& rope) {
  pool_.for_each(batch.row_count, [&](int row, int thread) {
    const BatchSequence& sequence = batch.sequences[batch.rows[row].sequence];
    if (sequence.length == 0) return;
    const float* end = row_of(latents, row) + latents.width;
    std::vector<float> key(end - layer.key_dim, end);
    std::vector<float> cos_sin(rope.dimensions);
    compute_cos_sin(rope, batch, row, cos_sin.data());
    normalize_wide_head(key.data(), layer.latent_dim, layer.norm.weight.get(), layer.norm.epsilon);
    rotate_head(rope, cos_sin.data(), &key[layer.latent_dim]);
    store({static_cast<const PagePool&>(cache), batch, sequence, layer, 0}, token_index(sequence, row), key.data(),
          nullptr, thread);
  });
}

void HostWideOps::attend_latent(const LatentRows& rows, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                                const Rope& rope, const Rows& output) {
  if (batch.row_count == 0) return;
  write_latents(rows.latents, batch, cache, layer, rope);
  const Rows absorbed{rows.scratch.data, DType::f32, batch.row_count, layer.query_heads * layer.key_dim};
  float* spare = row_of(absorbed, absorbed.count);
  const std::ptrdiff_t query_dim = layer.plain_dim() + rope.dimensions;
  multiply_heads(layer.key_ups, rows.queries, query_dim, absorbed, layer.key_dim, spare);
  pool_.for_each(batch.row_count, [&](int row, int /*thread*/) {
    std::vector<float> cos_sin(rope.dimensions);
    compute_cos_sin(rope, batch, row, cos_sin.data());
    for (std::ptrdiff_t head = 0; head < layer.query_heads; ++head) {
      float* rotated = row_of(absorbed, row) + head * layer.key_dim + layer.latent_dim;
      std::copy_n(row_of(rows.queries, row) + head * query_dim + layer.plain_dim(), rope.dimensions, rotated);
      rotate_head(rope, cos_sin.data(), rotated);
    }
  });
  attend_cached(absorbed, batch, static_cast<const PagePool&>(cache), layer, absorbed);
  multiply_heads(layer.value_ups, absorbed, layer.key_dim, output, layer.head_value_dim(), spare);
}

void HostWideOps::multiply_heads(const LatentLayer::Matrices& matrices, const Rows& from, std::ptrdiff_t from_stride,
                                 const Rows& to, std::ptrdiff_t to_stride, float* scratch) {
  const Rows input{scratch, DType::f32, from.count, matrices.front()->inputs()};
  const Rows output{row_of(input, input.count), DType::f32, from.count, matrices.front()->outputs()};
  for (std::ptrdiff_t head = 0; head < std::ssize(matrices); ++head) {
    for (int row = 0; row < from.count; ++row) {
      std::copy_n(row_of(from, row) + head * from_stride, input.width, row_of(input, row));
    }
    device_.linear(input, *matrices[head], output, {});
    for (int row = 0; row < from.count; ++row) {
      std::copy_n(row_of(output, row), output.width, row_of(to, row) + head * to_stride);
    }
  }
}

void HostWideOps::copy_leading(const Rows& input, const Rows& output) {
  for (int row = 0; row < input.count; ++row) std::copy_n(row_of(input, row), output.width, row_of(output, row));
}

void HostWideOps::attend_cached(const Rows& queries, const Batch& batch, const PagePool& cache, const WideLayer& layer,
                                const Rows& output) {
  const int group = layer.query_heads / layer.kv_heads;
  const int run_length = std::clamp(ceil_div(batch.row_count * layer.query_heads, pool_.threads()), 1, kMostQueries);
  std::vector<WideRun> runs;
  // The last queries see the most keys, so they start first.
  for (int sequence = batch.sequence_count - 1; sequence >= 0; --sequence) {
    for (int end = batch.sequences[sequence].rows * group; end > 0; end -= run_length) {
      runs.push_back({sequence, std::max(end - run_length, 0), std::min(end, run_length)});
    }
  }
  pool_.for_each(static_cast<int>(runs.size()) * layer.kv_heads, [&](int task, int thread) {
    const WideRun& run = runs[task / layer.kv_heads];
    const BatchSequence& sequence = batch.sequences[run.sequence];
    const int kv_head = task % layer.kv_heads;
    std::vector<WideQuery> own;
    for (int query = run.first; query < run.first + run.count; ++query) {
      const int row = sequence.first_row + query / group;
      const std::ptrdiff_t head = kv_head * group + query % group;
      own.push_back({row_of(queries, row) + head * layer.key_dim, token_index(sequence, row) + 1,
                     row_of(output, row) + head * layer.key_dim});
    }
    if (sequence.length > 0) return attend_run({cache, batch, sequence, layer, kv_head}, own, thread);
    for (const WideQuery& query : own) std::fill_n(query.result, layer.value_dim(), 0.0F);
  });
}

}  // namespace tailrace::cpu

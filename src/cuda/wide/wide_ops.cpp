#include "cuda/wide/wide_ops.h"

#include <algorithm>

#include "cuda/attention/attention.h"

namespace tailrace::cuda {
namespace {

/// More would each read their keys again, and the general kernel is then as quick.
constexpr int kMostFewRows = 2;

}  // namespace

WideCall GpuWideOps::begin_call(const Batch& batch, const KvCache& cache, const WideLayer& layer) {
  queue_.select();
  // The kernels read the batch before they wait for their inputs.
  if (layer.paged.layer == 0) launcher_.separate();
  const auto& pool = static_cast<const GpuCache&>(cache);
  WideCall call;
  call.type = cache.shape().compute_type;
  call.batch = batch;
  call.layer = layer;
  call.cache = {pool.layer(0), static_cast<std::size_t>(pool.layer(1) - pool.layer(0)),
                std::size_t{2} * kPageTokens * layer.key_dim, cache.shape().kv_heads};
  call.scratch = scratch_;
  return call;
}

// Under `batch_invariant` one kernel takes every query, and no keys are split.
void GpuWideOps::attend_cached(const WideCall& call, bool is_invariant) {
  constexpr int kMostPromptParts = 32;
  const Batch& batch = call.batch;
  const int multiprocessors = launcher_.limits().multiprocessors;
  const auto attend_by = launcher_.limits().hopper ? attend_wide_sm90 : attend_wide_sm80;
  int split_rows = is_invariant ? 0 : batch.decode_rows();
  if (batch.decode_count > 0) {
    attend_by(launcher_, call,
              {.decodes = true, .blocks = multiprocessors, .most_parts = is_invariant ? 1 : multiprocessors});
  }
  if (const int rows = batch.row_count - batch.decode_rows(); rows > 0) {
    const int prompts = batch.sequence_count - batch.decode_count;
    const int tiles = (rows * call.group() / kWideQueries + prompts) * call.layer.kv_heads;
    const int parts = is_invariant ? 1 : std::clamp(multiprocessors / tiles, 1, kMostPromptParts);
    attend_by(launcher_, call,
              {.blocks = tiles * parts, .most_parts = parts, .first_partial = 2 * multiprocessors * kWideQueries});
    if (parts > 1) split_rows = batch.row_count;
  }
  if (split_rows > 0) merge_wide_parts(launcher_, call, split_rows);
}

void GpuWideOps::attend(const Rows& qkv, const Batch& batch, KvCache& cache, const WideLayer& layer, const Rope& rope,
                        const Rows& output) {
  if (batch.row_count == 0) return;
  WideCall call = begin_call(batch, cache, layer);
  call.queries = {qkv.data, qkv.width, layer.key_dim};
  call.output = {output.data, output.width, layer.key_dim};
  prepare_wide_heads(launcher_, call, rope);
  attend_cached(call, cache.shape().numerics.batch_invariant);
}

void GpuWideOps::attend_latent(const LatentRows& rows, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                               const Rope& rope, const Rows& output) {
  if (batch.row_count == 0) return;
  WideCall call = begin_call(batch, cache, layer);
  call.queries = call.output = {rows.scratch.data, layer.query_heads * layer.key_dim, layer.key_dim};
  prepare_latents(launcher_, call, layer, rope, rows.queries, rows.latents);
  const bool is_invariant = cache.shape().numerics.batch_invariant;
  if (!is_invariant && batch.row_count <= kMostFewRows && layer.query_heads <= kFewRowsHeads) {
    return attend_few_rows(launcher_, call, layer, output);
  }
  attend_cached(call, is_invariant);
  project_values(launcher_, call, layer, output);
}

void GpuWideOps::write_latents(const Rows& latents, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                               const Rope& rope) {
  if (batch.row_count > 0) prepare_latents(launcher_, begin_call(batch, cache, layer), layer, rope, {}, latents);
}

void GpuWideOps::copy_leading(const Rows& input, const Rows& output) {
  queue_.select();
  if (input.count > 0) copy_leading_columns(launcher_, input, output);
}

}  // namespace tailrace::cuda

#include "layers/latent_attention.h"

#include <numeric>
#include <utility>

#include "layers/dense_part.h"

namespace tailrace {
namespace {

const MatrixSource& first_query_matrix(const LatentAttentionSpec& spec) {
  return spec.query_norm ? spec.query_down : spec.queries;
}

/// Quantisers often leave the latent's matrix alone, as their tiles do not divide it.
bool shares_first_gemm(const LatentAttentionSpec& spec) {
  const StoredMatrix& queries = *first_query_matrix(spec).slices.front().stored;
  const StoredMatrix& latent = *spec.latent.slices.front().stored;
  return queries.format == latent.format && queries.group_size == latent.group_size;
}

MatrixSource first_latent_gemm(const LatentAttentionSpec& spec) {
  MatrixSource first = first_query_matrix(spec);
  if (shares_first_gemm(spec)) first.slices.push_back(spec.latent.slices.front());
  return first;
}

MatrixSource parted_by_values(const LatentAttentionSpec& spec) {
  MatrixSource output = spec.output;
  output.input_unit = spec.value_dim;
  return output;
}

}  // namespace

LatentAttention::LatentAttention(const LatentAttentionSpec& spec, Norm norm, const SublayerSetup& setup)
    : activation_type_(setup.activation_type),
      query_rank_(spec.query_down.stacked_outputs()),
      norm_(std::move(norm)),
      query_norm_(add_norm(spec.query_norm, setup.weights)),
      first_(first_latent_gemm(spec), setup),
      output_(parted_by_values(spec), setup) {
  if (!shares_first_gemm(spec)) latent_.emplace(spec.latent, setup);
  if (query_rank_ > 0) queries_.emplace(spec.queries, setup);
  layer_.paged = setup.paged;
  layer_.paged.score_scale = spec.score_scale;
  layer_.query_heads = spec.heads;
  layer_.kv_heads = 1;
  layer_.key_dim = spec.latent.stacked_outputs();
  layer_.latent_dim = spec.expansion.inputs();
  layer_.norm = add_norm(spec.latent_norm, setup.weights);
  const auto add_heads = [&](Share part, bool transposed) {
    LatentLayer::Matrices matrices;
    for (int head = 0; head < spec.heads; ++head, part.first += spec.plain_dim + spec.value_dim) {
      matrices.push_back(setup.weights.add_matrix(dense_part(spec.expansion, part, transposed, setup.compute_type),
                                                  setup.compute_type));
    }
    return matrices;
  };
  layer_.key_ups = add_heads({0, spec.plain_dim}, true);
  layer_.value_ups = add_heads({spec.plain_dim, spec.value_dim}, false);
}

LatentAttention::Scratch LatentAttention::carve(Arena& scratch, int rows, bool attends) const {
  Scratch own;
  // A norm takes f32.
  own.first = scratch.take_rows(queries_ ? DType::f32 : activation_type_, rows, first_.outputs());
  own.latents = latent_ ? scratch.take_rows(DType::f32, rows, layer_.key_dim) : own.first;
  if (!attends) return own;
  own.low_rank = queries_ && !latent_ ? scratch.take_rows(DType::f32, rows, query_rank_) : own.first;
  own.queries = queries_ ? scratch.take_rows(activation_type_, rows, queries_->outputs()) : own.first;
  own.absorbed = scratch.take_rows(activation_type_, rows, layer_.scratch_width());
  own.attended = scratch.take_rows(activation_type_, rows, layer_.query_heads * layer_.head_value_dim());
  return own;
}

void LatentAttention::declare_write(Needs& needs) const {
  Arena scratch;
  carve(scratch, needs.rows, false);
  (latent_ ? *latent_ : first_).declare_project(needs, scratch);
}

void LatentAttention::declare(Needs& needs) const {
  Arena scratch;
  carve(scratch, needs.rows, true);
  first_.declare_project(needs, scratch);
  if (latent_) latent_->declare_project(needs, scratch);
  if (queries_) queries_->declare_project(needs, scratch);
  output_.declare_add_to(needs);
  needs.matrices.push_back({layer_.key_ups.front().get(), needs.rows});
  needs.matrices.push_back({layer_.value_ups.front().get(), needs.rows});
  needs.wide_layers.push_back(&layer_);
}

void LatentAttention::write_cache(StepContext step, const Rows& residual) const {
  const Rows latents = carve(step.scratch, residual.count, false).latents;
  (latent_ ? *latent_ : first_).project(step, residual, norm_, latents);
  step.device.wide_ops().write_latents(latents, step.batch, *step.cache, layer_, step.rope);
}

Rows LatentAttention::run(StepContext step, const Rows& residual) const {
  WideOps& ops = step.device.wide_ops();
  Scratch own = carve(step.scratch, residual.count, true);
  if (latent_) latent_->project(step, residual, norm_, own.latents);
  first_.project(step, residual, norm_, own.first);
  if (queries_) {
    // A lone row's leading columns are a row already, which saves a launch.
    if (latent_ || residual.count == 1) {
      own.low_rank.data = own.first.data;
    } else {
      ops.copy_leading(own.first, own.low_rank);
    }
    queries_->project(step, own.low_rank, query_norm_, own.queries);
  }
  ops.attend_latent({own.queries, own.latents, own.absorbed}, step.batch, *step.cache, layer_, step.rope, own.attended);
  output_.add_to(step, own.attended, residual);
  return own.attended;
}

LatentAttentionSpec LatentAttentionSpec::shard(Shard shard) const {
  if (shard.ranks == 1) return *this;
  const int unit = is_quantized(output) ? kShardInputUnit / std::gcd(kShardInputUnit, value_dim) : 1;
  const Share own = share_of(heads, unit, shard);
  const auto columns = [&](int each) { return Share{own.first * each, own.count * each}; };
  LatentAttentionSpec part = *this;
  part.heads = own.count;
  part.queries = take_outputs(queries, {columns(plain_dim + rope_dim)});
  part.expansion = take_outputs(expansion, {columns(plain_dim + value_dim)});
  part.output = take_inputs(output, columns(value_dim));
  return part;
}

std::unique_ptr<Sublayer> LatentAttentionSpec::create(Norm norm, const SublayerSetup& setup) const {
  return std::make_unique<LatentAttention>(*this, std::move(norm), setup);
}

}  // namespace tailrace

#include "layers/drafter/draft_layer.h"

#include <utility>

#include "layers/lora.h"

namespace tailrace {
namespace {

StepContext step_of(const DraftContext& context) {
  return {context.device, true, context.batch, &context.cache, context.rope, {}, context.scratch};
}

}  // namespace

DraftLayer::DraftLayer(const DraftLayerSpec& spec, const PagedLayer& paged, DType compute_type, const LayerSetup& setup)
    : activation_type_(setup.device.activation_type(compute_type)),
      paged_(paged),
      has_rope_(spec.attention.has_rope),
      has_gate_(spec.attention.has_gate),
      input_norm_(add_norm(spec.input_norm, setup.weights)),
      query_norm_(add_norm(spec.attention.query_norm, setup.weights)),
      key_norm_(add_norm(spec.attention.key_norm, setup.weights)),
      mlp_norm_(add_norm(spec.mlp_norm, setup.weights)) {
  const auto add = [&](const MatrixSource& source) { return setup.weights.add_matrix(source, compute_type); };
  const auto add_filter = [&](const std::optional<ConvolutionSpec>& filter) -> std::optional<Filter> {
    if (!filter) return {};
    return Filter{setup.weights.add_vector(filter->base_kernel), add(filter->projection), filter->taps,
                  filter->group_size};
  };
  const LoraSpec no_lora;
  const SublayerSetup as_sublayer{setup.weights, compute_type, activation_type_, no_lora, false, paged};
  if (spec.latent) {
    latent_ = std::make_unique<LatentAttention>(*spec.latent, input_norm_, as_sublayer);
  } else {
    const HeadShape& heads = spec.attention.heads;
    qkv_ = add(spec.attention.qkv);
    keys_and_values_ = add(
        take_outputs(spec.attention.qkv, {{heads.query_heads * heads.head_dim, 2 * heads.kv_heads * heads.head_dim}}));
    output_ = add(spec.attention.output);
  }
  if (spec.experts) {
    experts_ = spec.experts->create(mlp_norm_, as_sublayer);
  } else {
    gate_up_ = add(spec.mlp.gate_up);
    down_ = add(spec.mlp.down);
  }
  attention_filter_ = add_filter(spec.attention_convolution);
  mlp_filter_ = add_filter(spec.mlp_convolution);
}

DraftLayer::Scratch DraftLayer::carve(Arena& arena, int rows) const {
  const std::optional<Filter>& filter = attention_filter_ ? attention_filter_ : mlp_filter_;
  const int filtered_width = filter ? output_->outputs() : 0;
  return {arena.take_rows(activation_type_, rows, qkv_ ? qkv_->outputs() : 0),
          arena.take_rows(activation_type_, rows, output_ ? output_->inputs() : 0),
          arena.take_rows(activation_type_, rows, down_ ? down_->inputs() : 0),
          arena.take_rows(DType::f32, rows, filtered_width),
          arena.take_rows(activation_type_, rows, filtered_width),
          arena.take_rows(DType::f32, rows, filter ? filter->projection->outputs() : 0)};
}

void DraftLayer::declare(Needs& needs, int pass_rows) const {
  Arena pass;
  carve(pass, pass_rows);
  needs.hold_sublayer(pass.bytes());
  if (latent_) {
    latent_->declare_write(needs);
  } else {
    Arena cached;
    cached.take_rows(activation_type_, needs.rows, keys_and_values_->outputs());
    needs.hold_sublayer(cached.bytes());
    needs.matrices.push_back({keys_and_values_.get(), needs.rows});
  }
  for (const auto& matrix : {qkv_, output_, gate_up_, down_}) {
    if (matrix) needs.matrices.push_back({matrix.get(), pass_rows});
  }
  const int rows = std::exchange(needs.rows, pass_rows);
  if (latent_) latent_->declare(needs);
  if (experts_) experts_->declare(needs);
  needs.rows = rows;
  for (const auto& filter : {attention_filter_, mlp_filter_}) {
    if (filter) needs.matrices.push_back({filter->projection.get(), pass_rows});
  }
}

Rope DraftLayer::with_norms(Rope rope) const {
  if (!has_rope_) rope = {};
  rope.norms = {query_norm_.weight.get(), key_norm_.weight.get(), query_norm_.epsilon};
  return rope;
}

void DraftLayer::write_cache(DraftContext context, const Rows& input, const Rows& residual) const {
  if (latent_) return latent_->write_cache(step_of(context), residual);
  const Rows rows = context.scratch.take_rows(activation_type_, input.count, keys_and_values_->outputs());
  context.device.linear(input, *keys_and_values_, rows, {});
  context.device.draft_ops().write_cache(rows, context.batch, context.cache, paged_, with_norms(context.rope));
}

void DraftLayer::attend(const DraftContext& context, const Scratch& scratch, const Rows& input,
                        const Rows& residual) const {
  if (input.count > 0) {
    context.device.linear(input, *qkv_, scratch.qkv, {});
  } else {
    project(context, scratch, attention_filter_, residual, input_norm_, *qkv_, scratch.qkv);
  }
  context.device.attend_paged(scratch.qkv, context.batch, context.cache, paged_, with_norms(context.rope),
                              scratch.attended);
  if (has_gate_) context.device.gate_rows(scratch.qkv, scratch.attended);
  add_to(context, scratch, attention_filter_, scratch.attended, *output_, residual);
}

void DraftLayer::run(const DraftContext& context, const Rows& input, const Rows& residual) const {
  Arena arena = context.scratch;
  const Scratch scratch = carve(arena, residual.count);
  if (latent_) {
    latent_->run(step_of(context), residual);
  } else {
    attend(context, scratch, input, residual);
  }
  if (experts_) {
    experts_->run(step_of(context), residual);
    return;
  }
  project(context, scratch, mlp_filter_, residual, mlp_norm_, *gate_up_, scratch.gated);
  add_to(context, scratch, mlp_filter_, scratch.gated, *down_, residual);
}

Convolution DraftLayer::side_of(const Filter& filter, const DraftContext& context, const Scratch& scratch, int side) {
  return {.base = filter.base.get(),
          .coefficients = scratch.coefficients,
          .side = side,
          .taps = filter.taps,
          .group_size = filter.group_size,
          .block_rows = context.batch.decode_width,
          .accumulate = side == 1};
}

void DraftLayer::project(const DraftContext& context, const Scratch& scratch, const std::optional<Filter>& filter,
                         const Rows& residual, const Norm& norm, const Matrix& matrix, const Rows& output) {
  Device& device = context.device;
  if (!filter) return device.linear(residual, matrix, output, {.norm = &norm});
  device.linear(residual, *filter->projection, scratch.coefficients, {.norm = &norm});
  device.normalize(residual, norm, scratch.unfiltered);
  device.draft_ops().convolve(scratch.unfiltered, side_of(*filter, context, scratch, 0), scratch.filtered);
  device.linear(scratch.filtered, matrix, output, {});
}

void DraftLayer::add_to(const DraftContext& context, const Scratch& scratch, const std::optional<Filter>& filter,
                        const Rows& input, const Matrix& matrix, const Rows& residual) {
  if (!filter) return context.device.linear(input, matrix, residual, {.accumulate = true});
  context.device.linear(input, matrix, scratch.unfiltered, {});
  context.device.draft_ops().convolve(scratch.unfiltered, side_of(*filter, context, scratch, 1), residual);
}

}  // namespace tailrace

#include "layers/drafter/drafter.h"

#include <algorithm>

namespace tailrace {
namespace {

std::vector<int> draft_windows(const DrafterSpec& spec) {
  std::vector<int> windows;
  windows.reserve(spec.layers.size());
  for (const DraftLayerSpec& layer : spec.layers) windows.push_back(layer.attention.window);
  return windows;
}

}  // namespace

int most_drafting_sequences(const DrafterSpec& spec) {
  // A multiple of 8 keeps each pass's logits aligned.
  return kMaxDraftRows / std::max(spec.block_rows(), spec.drafts) / 8 * 8;
}

Drafter::Drafter(const DrafterSpec& spec, const DecoderSpec& target_spec, Decoder& target, const LayerSetup& setup)
    : spec_(spec),
      target_(target),
      target_width_(target_spec.shape.hidden_size),
      activation_type_(setup.device.activation_type(target_spec.compute_type)),
      windows_(draft_windows(spec)),
      rope_table_(spec.rope),
      hidden_norm_(add_norm(spec.hidden_norm, setup.weights)),
      final_norm_(add_norm(spec.final_norm, setup.weights)) {
  const auto add = [&](const MatrixSource& source) {
    return source.slices.empty() ? nullptr : setup.weights.add_matrix(source, target_spec.compute_type);
  };
  const DraftLayerSpec& first = spec.layers.front();
  // Latents take one unit a token: see device/wide_attention.h.
  const HeadShape heads =
      first.latent ? HeadShape{0, 1, first.latent->cache().heads.head_dim / 2} : first.attention.heads;
  attention_shape_ = {static_cast<int>(spec.layers.size()), heads.query_heads, heads.kv_heads, heads.head_dim,
                      target_spec.compute_type};
  embeddings_ = add(spec.embeddings);
  if (!embeddings_) embeddings_ = setup.shard.ranks == 1 ? target.embeddings() : add(target_spec.embeddings);
  if (projects_pairs()) target_norm_ = add_norm(target_spec.final_norm, setup.weights);
  for (const NormSpec& norm : spec.tap_norms) tap_norms_.push_back(add_norm(norm, setup.weights));
  projection_ = add(spec.projection);
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    PagedLayer paged = windows_.layers[index];
    paged.layer = index;
    paged.column = 0;
    paged.causal = spec.layers[index].causal;
    layers_.emplace_back(spec.layers[index], paged, target_spec.compute_type, setup);
  }
  head_ = add(spec.head);
  if (!spec.selector) return;
  predecessors_ = add(spec.selector->predecessors);
  successors_ = add(spec.selector->successors);
  gates_ = add(spec.selector->projection);
}

void Drafter::declare(Needs& needs) const {
  needs.draft_attention = attention_shape_;
  needs.cache_groups = std::max(needs.cache_groups, static_cast<int>(windows_.group_windows.size()));
  Needs own{needs.rows};
  for (const DraftLayer& layer : layers_) layer.declare(own, kMaxDraftRows);
  needs.matrices.insert(needs.matrices.end(), own.matrices.begin(), own.matrices.end());
  needs.experts.insert(needs.experts.end(), own.experts.begin(), own.experts.end());
  needs.wide_layers.insert(needs.wide_layers.end(), own.wide_layers.begin(), own.wide_layers.end());
  needs.matrices.push_back({projection_.get(), needs.rows});
  needs.matrices.push_back({head_.get(), kMaxDraftRows});
  if (gates_) needs.matrices.push_back({gates_.get(), kMaxDraftRows});
}

Drafter::Buffers Drafter::carve(Arena& arena, const Needs& needs) const {
  const int width = spec_.hidden_size;
  Needs own{needs.rows};
  for (const DraftLayer& layer : layers_) layer.declare(own, kMaxDraftRows);
  return {.features = arena.take_rows(activation_type_, needs.rows, projection_->inputs()),
          .projected = arena.take_rows(DType::f32, needs.rows, width),
          .embedded = arena.take_rows(DType::f32, spec_.kind == DrafterKind::block ? 0 : needs.rows, width),
          .input = arena.take_rows(activation_type_, needs.rows,
                                   is_latent() ? 0 : spec_.layers.front().attention.qkv.inputs()),
          .rows = arena.take<BatchRow>(needs.rows),
          .residual = arena.take_rows(DType::f32, kMaxDraftRows, width),
          .gates = arena.take_rows(DType::f32, kMaxDraftRows, gates_ ? gates_->outputs() : 0),
          .logits = arena.take_rows(DType::f32, kMaxDraftRows, head_->outputs()),
          .listed = arena.take<TokenLogprob>(std::size_t{kMaxDraftRows} * kMaxCandidates),
          .sequences = arena.take<BatchSequence>(kMaxDraftRows),
          .last_rows = arena.take<std::int32_t>(kMaxDraftRows),
          .head_tokens = arena.take_rows(DType::i32, 1, static_cast<int>(spec_.head_tokens.size())),
          .rope_table = arena.take_rows(DType::i32, 1, static_cast<int>(rope_table_.words().size())),
          .layers = arena.take_arena(own.sublayer_bytes)};
}

std::size_t Drafter::activation_bytes(const Needs& needs) const {
  Arena arena;
  carve(arena, needs);
  return arena.bytes();
}

void Drafter::allocate(Device& device, const Needs& needs, int history_pages) {
  device_ = &device;
  memory_ = device.allocate(activation_bytes(needs));
  Arena arena(memory_.get());
  buffers_ = carve(arena, needs);
  if (!cache_) cache_ = device.create_cache(attention_shape_, history_pages);
  device.upload(buffers_.head_tokens.data, spec_.head_tokens.data(), buffers_.head_tokens.bytes());
  device.upload(buffers_.rope_table.data, rope_table_.words().data(), buffers_.rope_table.bytes());
  rope_ = rope_table_.over(buffers_.rope_table.data);
  target_.tap({spec_.taps, buffers_.features});
}

Batch Drafter::with_own_rows(Batch batch) const {
  batch.rows = buffers_.rows;
  batch.page_tokens = nullptr;
  batch.embeddings = {};
  return batch;
}

Rows Drafter::embed(const Batch& batch) const {
  const Rows rows = first_rows(buffers_.embedded, batch.row_count);
  device_->embed(*embeddings_, 0, batch, rows);
  return rows;
}

Rows Drafter::attention_input(const Batch& batch, const Rows& hidden) const {
  const Rows input = first_rows(buffers_.input, hidden.count);
  if (is_latent()) return {};
  if (spec_.kind == DrafterKind::mtp) {
    device_->normalize(hidden, layers_.front().input_norm(), input);
    return input;
  }
  device_->draft_ops().place_columns(hidden, input, input.width - hidden.width);
  if (spec_.kind == DrafterKind::eagle1) return input;
  device_->draft_ops().place_columns(embed(batch), input, 0);
  device_->normalize_columns(input, 0, hidden.width, layers_.front().input_norm());
  device_->normalize_columns(input, hidden.width, hidden.width, hidden_norm_);
  return input;
}

void Drafter::project(const Batch& batch, const Rows& projected) const {
  const Rows features = first_rows(buffers_.features, projected.count);
  if (projects_pairs()) device_->draft_ops().place_columns(embed(batch), features, 0);
  const int normed_width = spec_.norms_all_taps ? features.width : target_width_;
  int column = 0;
  for (const Norm& norm : tap_norms_) {
    device_->normalize_columns(features, column, normed_width, norm);
    column += normed_width;
  }
  device_->linear(features, *projection_, projected, {});
}

// Rows of rejected drafts are cached too, past the sequence's end, where later steps overwrite them.
void Drafter::follow(const Batch& batch, const SlotStep& step) {
  const Batch shifted = with_own_rows(batch);
  const Rows projected = first_rows(buffers_.projected, batch.row_count);
  if (spec_.kind != DrafterKind::block) device_->draft_ops().shift_tokens(batch, step, buffers_.rows);
  if (projects_pairs()) {
    device_->normalize_columns(first_rows(buffers_.features, batch.row_count), projected.width, target_width_,
                               target_norm_);
  }
  project(shifted, projected);

  const Rows input = first_rows(buffers_.input, batch.row_count);
  if (spec_.kind == DrafterKind::block) {
    device_->normalize(projected, hidden_norm_, input);
  } else {
    attention_input(shifted, projected);
  }
  if (!is_latent()) device_->plan_attention(batch, *cache_, rope_, std::span(windows_.group_windows).first(1));
  for (const DraftLayer& layer : layers_)
    layer.write_cache({*device_, batch, *cache_, rope_, buffers_.layers}, input, projected);
}

// EAGLE's row for a token lies one place before it, beside the features that it is paired with.
Batch Drafter::begin_pass(const Batch& batch, const SlotStep& step, const Rows& drafts, int draft) {
  device_->draft_ops().begin_pass(batch, step,
                                  {.rows_each = spec_.block_rows(),
                                   .offset = spec_.kind == DrafterKind::block ? 0 : draft - 1,
                                   .draft = draft - 1,
                                   .mask_token = spec_.mask_token,
                                   .drafts = static_cast<float*>(drafts.data),
                                   .rows = buffers_.rows,
                                   .sequences = buffers_.sequences,
                                   .last_rows = buffers_.last_rows});
  Batch own = with_own_rows(batch);
  own.sequences = buffers_.sequences;
  own.decode_width = spec_.block_rows();
  own.row_count = own.sequence_count * own.decode_width;
  if (!is_latent()) device_->plan_attention(own, *cache_, rope_, windows_.group_windows);
  return own;
}

void Drafter::propose(const Batch& batch, const SlotStep& step, const Rows& drafts) {
  const int candidates = spec_.selector && spec_.selector->candidates > 0 ? spec_.selector->candidates : kMaxCandidates;
  const DraftChoice choice{
      .logits = {},
      .candidates = std::min({candidates, kMaxCandidates, head_->outputs()}),
      .column_tokens = spec_.head_tokens.empty() ? nullptr : static_cast<std::int32_t*>(buffers_.head_tokens.data),
      .predecessors = predecessors_.get(),
      .successors = successors_.get(),
      .listed = buffers_.listed,
      .drafts = static_cast<float*>(drafts.data)};
  if (spec_.kind == DrafterKind::block) {
    propose_block(batch, step, choice, drafts);
  } else {
    propose_chain(batch, step, choice, drafts);
  }
}

void Drafter::propose_block(const Batch& batch, const SlotStep& step, DraftChoice choice, const Rows& drafts) {
  const Batch own = begin_pass(batch, step, drafts, 0);
  const Rows residual = first_rows(buffers_.residual, own.row_count);
  device_->embed(*embeddings_, 0, own, residual);
  for (const DraftLayer& layer : layers_) layer.run({*device_, own, *cache_, rope_, buffers_.layers}, {}, residual);
  choice.logits = first_rows(buffers_.logits, own.row_count);
  choice.rows_each = own.decode_width;
  choice.count = spec_.drafts;
  device_->linear(residual, *head_, choice.logits, {.norm = &final_norm_});
  if (gates_) {
    choice.gates = first_rows(buffers_.gates, own.row_count);
    device_->linear(residual, *gates_, choice.gates, {.norm = &final_norm_});
  }
  device_->draft_ops().choose(step, choice);
}

void Drafter::propose_chain(const Batch& batch, const SlotStep& step, DraftChoice choice, const Rows& drafts) {
  DraftOps& ops = device_->draft_ops();
  const Rows hidden = first_rows(buffers_.residual, batch.sequence_count);
  for (choice.first = 0; choice.first < spec_.drafts; ++choice.first) {
    const Batch own = begin_pass(batch, step, drafts, choice.first);
    if (choice.first == 0) {
      device_->gather_rows(buffers_.projected, buffers_.last_rows, hidden);
    } else if (spec_.norm_output || spec_.kind == DrafterKind::mtp) {
      device_->normalize(hidden, final_norm_, hidden);
    }
    if (choice.first > 0 && projects_pairs()) {
      ops.place_columns(hidden, first_rows(buffers_.features, hidden.count), hidden.width);
      project(own, hidden);
    }
    const Rows input = attention_input(own, hidden);
    if (spec_.norm_before_residual) device_->normalize(hidden, hidden_norm_, hidden);
    layers_.front().run({*device_, own, *cache_, rope_, buffers_.layers}, input, hidden);

    choice.logits = buffers_.logits.slice(choice.first * most_drafting_sequences(spec_), hidden.count);
    if (final_norm_.weight) {
      device_->linear(hidden, *head_, choice.logits, {.norm = &final_norm_});
    } else {
      device_->linear(attention_input(own, hidden), *head_, choice.logits, {});
    }
    ops.choose(step, choice);
  }
}

Rows Drafter::logits_of(int sequence, int draft) const {
  return buffers_.logits.slice(spec_.kind == DrafterKind::block
                                   ? (sequence + 1) * spec_.block_rows() - spec_.drafts + draft
                                   : draft * most_drafting_sequences(spec_) + sequence,
                               1);
}

}  // namespace tailrace

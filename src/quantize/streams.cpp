#include "quantize/streams.h"

#include "engine/memory_plan.h"
#include "layers/activations.h"
#include "layers/rope_table.h"

namespace tailrace {

void check_room(Device& device, std::size_t layer_bytes, std::size_t token_bytes, std::int64_t tokens) {
  const std::size_t free = device.free_bytes();
  if (token_bytes + layer_bytes <= free) return;
  throw OutOfMemoryError(concat("Quantising needs ", describe_bytes(layer_bytes), " for one layer and ",
                                describe_bytes(token_bytes), " for ", tokens, " calibration tokens, but ",
                                device.description(), " has ", describe_bytes(free),
                                " free. Lower --calib-samples or --calib-seqlen, or use another --device."));
}

Streams::Streams(Workbench& bench, const Placement& placement, const Model& model,
                 std::span<const CalibrationSample> samples, std::size_t spare_bytes)
    : bench_(bench), placement_(placement), decoder_(model.decoder), plan_(samples), memory_(unplaced_memory()) {
  Device& device = bench.device();
  const StepLimits limits = chunk_limits(plan_, decoder_, {});
  const std::size_t token_bytes = bytes_together(memory_.all()) + device.page_bytes(limits.attention) * plan_.pages;
  check_room(device, spare_bytes + device.workspace_bytes(limits), token_bytes, plan_.total_rows);
  buffer_ = allocate_together(device, memory_.all());
  cache_ = device.create_cache(limits.attention, plan_.pages);
  const RopeTable table(decoder_.rope);
  rope_table_ = bench.upload(table.words());
  rope_ = table.over(rope_table_.data());
  chunks_ = embed_samples(bench, placement, model, plan_, memory_.original);
  plan_.chunks.clear();
  bench.run(Gather{Panel::of(memory_.original), Panel::of(memory_.quantized)});
}

Streams::Memory Streams::unplaced_memory() const {
  const DType type = bench_.device().activation_type(decoder_.compute_type);
  const int width = decoder_.shape.width;
  const int qkv_width = chunk_limits(plan_, decoder_, {}).attention.qkv_width();
  const int inner = std::max(inner_width(Half::attention), inner_width(Half::mlp));
  const int rank = decoder_.largest_adapter_rank();
  const int adapted_rows = rank > 0 ? plan_.rows : 0;
  return {.original = {nullptr, DType::f32, plan_.total_rows, width},
          .quantized = {nullptr, DType::f32, plan_.total_rows, width},
          .qkv = {nullptr, type, plan_.rows, qkv_width},
          .inner = {nullptr, type, plan_.rows, inner},
          .reduced = {nullptr, type, adapted_rows, rank},
          .addend = {nullptr, type, adapted_rows, std::max(qkv_width, inner)},
          .up_addend = {nullptr, type, adapted_rows, inner},
          .inputs = {nullptr, DType::f32, plan_.rows, std::max(width, inner)},
          .errors = {nullptr, DType::f32, plan_.rows, width},
          .token_weights = {nullptr, DType::f32, 1, plan_.rows}};
}

int Streams::inner_width(Half half) const {
  return half == Half::mlp ? decoder_.shape.mlp_width : decoder_.shape.query_heads * decoder_.shape.head_size;
}

std::vector<Streams::Block> Streams::load(Half half, const std::vector<LayerSpec>& layers) {
  const auto loader = bench_.device().create_loader();
  std::vector<Block> blocks;
  std::vector<MatrixUse> uses;
  for (const LayerSpec& layer : layers) {
    DecoderSpec alone;
    // A device whose rows are f32 may still round them for a bf16 model, which statistics are better without.
    const bool has_wide_rows = bench_.device().activation_type(decoder_.compute_type) == DType::f32;
    alone.compute_type = has_wide_rows ? DType::f16 : decoder_.compute_type;
    alone.norm_epsilon = decoder_.norm_epsilon;
    alone.layers = {layer};
    if (half == Half::attention) {
      blocks.emplace_back(Attention(alone, 0, placement_, *loader));
    } else {
      blocks.emplace_back(Mlp(alone, 0, placement_, *loader));
    }
    std::visit([&](const auto& block) { block.list_matrices(plan_.rows, uses); }, blocks.back());
  }
  loader->load({});
  bench_.device().reserve(chunk_limits(plan_, decoder_, uses));
  return blocks;
}

Rows Streams::run(const Block& block, const SampleChunk& chunk, const Rows& residual) {
  bench_.poll();
  AdapterStep adapted;
  if (chunk.has_images && memory_.reduced.count > 0) {
    adapted = {{0, residual.count}, chunk.batch.rows, memory_.reduced, memory_.addend, memory_.up_addend};
  }
  const auto* mlp = std::get_if<Mlp>(&block);
  const Rows inner = view(memory_.inner, residual.count, inner_width(mlp != nullptr ? Half::mlp : Half::attention));
  if (mlp != nullptr) {
    mlp->write_term(residual, inner, adapted);
    return inner;
  }
  bench_.device().plan_attention(chunk.batch, *cache_, rope_);
  std::get<Attention>(block).write_term(
      residual, {chunk.batch, *cache_, rope_, first_rows(memory_.qkv, residual.count), inner}, adapted);
  return inner;
}

void Streams::pass(Half half, const LayerSpec& layer, const Rows& stream) {
  const std::vector<Block> blocks = load(half, {layer});
  for (const SampleChunk& chunk : chunks_) run(blocks.front(), chunk, chunk.of(stream));
  bench_.finish();
}

// The error at the outputs is the inputs' drift times the weights. There are more outputs than inputs, so it is cheaper
// to sum the drift's moments and multiply by the weights once.
Statistics Streams::before_first(const StoredTensor& norm_weights, const Panel& weights) {
  Device& device = bench_.device();
  const auto loader = device.create_loader();
  const Norm norm{loader->add_vector(norm_weights), decoder_.norm_epsilon};
  loader->load({});

  const int width = decoder_.shape.width;
  Statistics statistics(bench_, width);
  const OwnedPanel drift_moments = bench_.zeros(width, width);
  for (const SampleChunk& chunk : chunks_) {
    const Rows inputs = view(memory_.inputs, chunk.batch.row_count, width);
    const Rows drift = first_rows(memory_.errors, inputs.count);
    device.normalize(chunk.of(memory_.quantized), norm, inputs);
    device.normalize(chunk.of(memory_.original), norm, drift);
    bench_.run(WeighRows{drift, Panel::of(inputs), nullptr, Panel::of(drift)});
    statistics.add(bench_, Panel::of(inputs));
    bench_.add_product({Panel::of(drift), Panel::of(inputs), drift_moments});
  }
  statistics.pull = bench_.zeros(width, weights.columns);
  bench_.add_product({drift_moments, weights, statistics.pull});
  bench_.finish();
  return statistics;
}

// The error includes the residual's own. A token counts as the next norm will see it, so that the few with huge
// residuals do not drown the rest.
Statistics Streams::before_second(Half half, const LayerSpec& original, const LayerSpec& partly_rounded) {
  const std::vector<Block> blocks = load(half, {original, partly_rounded});
  Statistics statistics(bench_, inner_width(half));
  statistics.pull = bench_.zeros(inner_width(half), decoder_.shape.width);
  auto* token_weights = static_cast<float*>(memory_.token_weights.data);
  for (const SampleChunk& chunk : chunks_) {
    const Rows wanted = chunk.of(memory_.original);
    const Rows reached = first_rows(memory_.errors, wanted.count);
    run(blocks.front(), chunk, wanted);
    bench_.run(Gather{Panel::of(chunk.of(memory_.quantized)), Panel::of(reached)});
    const Rows inner = run(blocks.back(), chunk, reached);

    const Panel inputs = Panel::of(view(memory_.inputs, inner.count, inner.width));
    const Panel errors = Panel::of(reached);
    bench_.run(InverseRms{Panel::of(wanted), std::max(decoder_.norm_epsilon, 1e-12F), token_weights});
    bench_.run(WeighRows{inner, {}, token_weights, inputs});
    bench_.run(WeighRows{wanted, errors, token_weights, errors});
    statistics.add(bench_, inputs);
    bench_.add_product({inputs, errors, statistics.pull});
  }
  bench_.finish();
  return statistics;
}

}  // namespace tailrace

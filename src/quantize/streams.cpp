#include "quantize/streams.h"

#include "base/text.h"
#include "device/adapters.h"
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
    : bench_(bench), decoder_(model.decoder), plan_(samples) {
  Device& device = bench.device();
  Needs needs = chunk_needs(plan_, decoder_);
  const auto weights = device.create_weight_list();
  std::vector<Loaded> all;
  for (const SublayerSpec* sublayer : decoder_.sublayers())
    all.push_back(create({*sublayer, decoder_.lora}, *weights, needs));
  Arena sized;
  carve(sized, needs.sublayer_bytes);
  const std::size_t token_bytes = sized.bytes() + device.page_bytes(needs.attention) * plan_.pages;
  check_room(device, spare_bytes + device.workspace_bytes(needs), token_bytes, plan_.total_rows);
  buffer_ = device.allocate(sized.bytes());
  Arena arena(buffer_.get());
  memory_ = carve(arena, needs.sublayer_bytes);
  cache_ = device.create_cache(needs.attention, plan_.pages);
  const RopeTable table(decoder_.rope);
  rope_table_ = bench.upload(table.words());
  rope_ = table.over(rope_table_.data());
  chunks_ = embed_samples(bench, placement, model, plan_, memory_.original);
  plan_.chunks.clear();
  bench.run(Gather{Panel::of(memory_.original), Panel::of(memory_.quantized)});
}

Streams::Memory Streams::carve(Arena& arena, std::size_t sublayer_bytes) const {
  const int hidden_size = decoder_.shape.hidden_size;
  int most_inputs = hidden_size;
  for (const SublayerSpec* sublayer : decoder_.sublayers()) {
    most_inputs = std::max(most_inputs, sublayer->matrices().back()->inputs());
  }
  return {.original = arena.take_rows(DType::f32, plan_.total_rows, hidden_size),
          .quantized = arena.take_rows(DType::f32, plan_.total_rows, hidden_size),
          .sublayer = arena.take_arena(sublayer_bytes),
          .inputs = arena.take_rows(DType::f32, plan_.rows, most_inputs),
          .errors = arena.take_rows(DType::f32, plan_.rows, hidden_size),
          .token_weights = arena.take_rows(DType::f32, 1, plan_.rows)};
}

Streams::Loaded Streams::create(const Source& source, WeightList& weights, Needs& needs) const {
  const DType activation_type = bench_.device().activation_type(decoder_.compute_type);
  // A device whose rows are f32 may still round them for a bf16 model, which statistics are better without.
  const DType compute_type = activation_type == DType::f32 ? DType::f16 : decoder_.compute_type;
  const std::optional<CacheSpec> cache = source.spec.cache();
  Loaded loaded{source.spec.create({.weights = weights,
                                    .compute_type = compute_type,
                                    .activation_type = activation_type,
                                    .lora = source.lora,
                                    .paged = {.window = cache ? cache->window : 0}}),
                cache};
  loaded.sublayer->declare(needs);
  return loaded;
}

std::vector<Streams::Loaded> Streams::load(std::initializer_list<Source> sources) {
  const auto loader = bench_.device().create_loader();
  Needs needs = chunk_needs(plan_, decoder_);
  std::vector<Loaded> all;
  for (const Source& source : sources) all.push_back(create(source, *loader, needs));
  loader->load({});
  bench_.device().reserve(needs);
  return all;
}

Rows Streams::run(const Loaded& loaded, const SampleChunk& chunk, const Rows& residual) {
  bench_.poll();
  Device& device = bench_.device();
  const auto& [lora_rows, image_runs] = chunk.lora;
  if (lora_rows.count > 0) device.adapter_ops().plan(chunk.batch.rows + lora_rows.first, lora_rows.count, image_runs);
  if (loaded.cache) device.plan_attention(chunk.batch, *cache_, rope_, {&loaded.cache->window, 1});
  return loaded.sublayer->run({device, true, chunk.batch, cache_.get(), rope_, lora_rows, memory_.sublayer}, residual);
}

void Streams::pass(const Source& source, const Rows& stream) {
  const std::vector<Loaded> loaded = load({source});
  for (const SampleChunk& chunk : chunks_) run(loaded.front(), chunk, chunk.of(stream));
  bench_.finish();
}

// The error at the outputs is the inputs' drift times the weights. There are more outputs than inputs, so it is cheaper
// to sum the drift's moments and multiply by the weights once.
Statistics Streams::before_first(const NormSpec& norm_spec, const Panel& weights) {
  Device& device = bench_.device();
  const auto loader = device.create_loader();
  const Norm norm = add_norm(norm_spec, *loader);
  loader->load({});

  const int width = decoder_.shape.hidden_size;
  Statistics statistics(bench_, width);
  const OwnedPanel drift_moments = bench_.zeros(width, width);
  for (const SampleChunk& chunk : chunks_) {
    const Rows inputs = view(memory_.inputs, chunk.batch.row_count, width);
    const Rows drift = first_rows(memory_.errors, inputs.count);
    device.normalize(chunk.of(memory_.quantized), norm, inputs);
    device.normalize(chunk.of(memory_.original), norm, drift);
    bench_.run(WeighRows{drift, Panel::of(inputs), nullptr, Panel::of(drift)});
    statistics.add(bench_, Panel::of(inputs));
    bench_.add_gemm({Panel::of(drift), Panel::of(inputs), drift_moments});
  }
  statistics.pull = bench_.zeros(width, weights.columns);
  bench_.add_gemm({drift_moments, weights, statistics.pull});
  bench_.finish();
  return statistics;
}

// The error includes the residual's own. A token counts as the next norm will see it, so that the few with huge
// residuals do not drown the rest.
Statistics Streams::before_second(const SublayerSpec& original, const AdaptedSublayer& partly_rounded) {
  const std::vector<Loaded> both = load({{original, decoder_.lora}, {partly_rounded.spec, partly_rounded.lora}});
  const int inner_width = original.matrices().back()->inputs();
  Statistics statistics(bench_, inner_width);
  statistics.pull = bench_.zeros(inner_width, decoder_.shape.hidden_size);
  auto* token_weights = static_cast<float*>(memory_.token_weights.data);
  for (const SampleChunk& chunk : chunks_) {
    const Rows wanted = chunk.of(memory_.original);
    const Rows reached = first_rows(memory_.errors, wanted.count);
    run(both.front(), chunk, wanted);
    bench_.run(Gather{Panel::of(chunk.of(memory_.quantized)), Panel::of(reached)});
    const Rows inner = run(both.back(), chunk, reached);

    const Panel inputs = Panel::of(view(memory_.inputs, inner.count, inner.width));
    const Panel errors = Panel::of(reached);
    bench_.run(InverseRms{Panel::of(wanted), std::max(original.input_norm.epsilon, 1e-12F), token_weights});
    bench_.run(WeighRows{inner, {}, token_weights, inputs});
    bench_.run(WeighRows{wanted, errors, token_weights, errors});
    statistics.add(bench_, inputs);
    bench_.add_gemm({inputs, errors, statistics.pull});
  }
  bench_.finish();
  return statistics;
}

}  // namespace tailrace

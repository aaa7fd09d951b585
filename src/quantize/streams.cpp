#include "quantize/streams.h"

#include "device/adapters.h"
#include "device/grid.h"
#include "layers/rope_table.h"
#include "quantize/room.h"

namespace tailrace {

Streams::Streams(Workbench& bench, const Placement& placement, const Model& model,
                 std::span<const CalibrationSample> samples)
    : bench_(bench), decoder_(model.decoder), plan_(samples) {
  Device& device = bench.device();
  Needs needs = chunk_needs(plan_, decoder_);
  const auto weights = device.create_weight_list();
  std::vector<Loaded> all;
  for (const SublayerSpec* sublayer : decoder_.sublayers()) {
    all.push_back(create({*sublayer, decoder_.lora}, *weights, needs));
    if (!std::holds_alternative<ExpertsSpec>(sublayer->body)) continue;
    all.push_back(create({experts_of(*sublayer).front(), decoder_.lora}, *weights, needs));
  }
  states_ = {.shape = needs.delta_net, .layers = 1, .activation_type = device.activation_type(decoder_.compute_type)};
  const std::size_t state_bytes = states_.state_bytes() * plan_.sequences;
  Arena sized;
  carve(sized, needs.sublayer_bytes);
  const std::size_t token_bytes = sized.bytes() + device.page_bytes(needs.attention) * plan_.pages + state_bytes;
  check_room(device, layer_bytes(decoder_) + device.workspace_bytes(needs), token_bytes, plan_.total_rows);
  states_memory_ = device.allocate(state_bytes);
  states_.memory = states_memory_.get();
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
    sublayer->visit_matrices([&](const MatrixSource& matrix) { most_inputs = std::max(most_inputs, matrix.inputs()); });
  }
  return {.original = arena.take_rows(DType::f32, plan_.total_rows, hidden_size),
          .quantized = arena.take_rows(DType::f32, plan_.total_rows, hidden_size),
          .sublayer = arena.take_arena(sublayer_bytes),
          .inputs = arena.take_rows(DType::f32, plan_.rows, most_inputs),
          .errors = arena.take_rows(DType::f32, plan_.rows, hidden_size),
          .terms = arena.take_rows(DType::f32, plan_.rows, hidden_size),
          .token_weights = arena.take_rows(DType::f32, 1, plan_.rows)};
}

// A device whose rows are f32 may still round them for a bf16 model, which statistics are better without.
DType Streams::compute_type() const {
  return bench_.device().activation_type(decoder_.compute_type) == DType::f32 ? DType::f16 : decoder_.compute_type;
}

Streams::Loaded Streams::create(const Source& source, WeightList& weights, Needs& needs) const {
  const std::optional<CacheSpec> cache = source.spec.cache();
  Loaded loaded{source.spec.create({.weights = weights,
                                    .compute_type = compute_type(),
                                    .activation_type = bench_.device().activation_type(decoder_.compute_type),
                                    .lora = source.lora,
                                    .paged = {.window = cache ? cache->window : 0}}),
                cache};
  loaded.sublayer->declare(needs);
  return loaded;
}

std::vector<Streams::Loaded> Streams::load(const std::vector<Source>& sources) {
  const auto loader = bench_.device().create_loader();
  Needs needs = chunk_needs(plan_, decoder_);
  std::vector<Loaded> all;
  all.reserve(sources.size());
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
  return loaded.sublayer->run({device, true, chunk.batch, cache_.get(), rope_, lora_rows, memory_.sublayer, states_},
                              residual);
}

void Streams::pass(const Source& source, const Rows& stream) {
  const std::vector<Loaded> loaded = load({source});
  for (const SampleChunk& chunk : chunks_) run(loaded.front(), chunk, chunk.of(stream));
  bench_.finish();
}

void Streams::add_deepstack(std::size_t layer) {
  const int width = decoder_.shape.hidden_size;
  for (const SampleChunk& chunk : chunks_) {
    if (layer >= chunk.deepstack.size()) continue;
    const auto values = bench_.upload(chunk.deepstack[layer]);
    const Rows features{values.data(), DType::f32, static_cast<int>(chunk.deepstack[layer].size() / width), width};
    for (const Rows& stream : {memory_.original, memory_.quantized}) {
      bench_.device().grid_ops().add_features(chunk.batch.rows, 0, features, chunk.of(stream));
    }
    bench_.finish();
  }
}

Norm Streams::load_norm(const NormSpec& spec) {
  const auto loader = bench_.device().create_loader();
  Norm norm = add_norm(spec, *loader);
  loader->load({});
  return norm;
}

Streams::Pieces Streams::whole_chunks() const {
  Pieces pieces;
  for (const SampleChunk& chunk : chunks_) pieces.all.push_back({chunk.first_row, chunk.batch.row_count});
  return pieces;
}

Rows Streams::gather(const Rows& stream, const Piece& piece, const Rows& buffer) {
  const Rows rows = view(buffer, piece.count, stream.width);
  bench_.run(Gather{Panel::of(stream.slice(piece.first, stream.count - piece.first)), Panel::of(rows), {piece.rows}});
  return rows;
}

// The error at the outputs is the inputs' drift times the weights. There are more outputs than inputs, so it is cheaper
// to sum the drift's moments and multiply by the weights once.
Statistics Streams::before_first(const Norm& norm, const Panel& weights, const RoutedRows* routed) {
  const int width = decoder_.shape.hidden_size;
  Statistics statistics(bench_, width);
  statistics.pull = bench_.zeros(width, weights.columns);
  const Pieces pieces = routed != nullptr ? pieces_of(*routed) : whole_chunks();
  if (pieces.all.empty()) return statistics;
  const OwnedPanel drift_moments = bench_.zeros(width, width);
  for (const Piece& piece : pieces.all) {
    const Rows inputs = gather(memory_.quantized, piece, memory_.inputs);
    const Rows drift = gather(memory_.original, piece, memory_.errors);
    for (const Rows& rows : {inputs, drift}) bench_.device().normalize(rows, norm, rows);
    bench_.run(WeighRows{drift, Panel::of(inputs), piece.shares, Panel::of(drift)});
    bench_.run(WeighRows{inputs, {}, piece.shares, Panel::of(inputs)});
    statistics.add(bench_, Panel::of(inputs));
    bench_.add_gemm({Panel::of(drift), Panel::of(inputs), drift_moments});
  }
  bench_.add_gemm({drift_moments, weights, statistics.pull});
  bench_.finish();
  return statistics;
}

// The error includes the residual's own.
Statistics Streams::before_second(const SublayerSpec& original, const AdaptedSublayer& partly_rounded) {
  const std::vector<Loaded> both = load({{original, decoder_.lora}, {partly_rounded.spec, partly_rounded.lora}});
  Statistics statistics = empty_second(original);
  for (const SampleChunk& chunk : chunks_) {
    const Rows wanted = chunk.of(memory_.original);
    run(both.front(), chunk, wanted);
    weigh_tokens(Panel::of(wanted), original.input_norm);
    const Rows reached = gather(memory_.quantized, {chunk.first_row, wanted.count}, memory_.errors);
    add_second(statistics, run(both.back(), chunk, reached), wanted, reached);
  }
  bench_.finish();
  return statistics;
}

Statistics Streams::empty_second(const SublayerSpec& sublayer) {
  const int inner_width = sublayer.matrices().back()->inputs();
  Statistics statistics(bench_, inner_width);
  statistics.pull = bench_.zeros(inner_width, decoder_.shape.hidden_size);
  return statistics;
}

// A token counts as the next norm will see it, so that the few with huge residuals do not drown the rest.
Panel Streams::weigh_tokens(const Panel& residuals, const NormSpec& norm) {
  const Panel weights = Panel::of(memory_.token_weights).column_span(0, residuals.rows);
  bench_.run(InverseRms{residuals, std::max(norm.epsilon, 1e-12F), weights.data});
  return weights;
}

void Streams::add_second(const Statistics& statistics, const Rows& inner, const Rows& wanted, const Rows& reached) {
  const float* token_weights = Panel::of(memory_.token_weights).data;
  const Panel inputs = Panel::of(view(memory_.inputs, inner.count, inner.width));
  const Panel errors = Panel::of(reached);
  bench_.run(WeighRows{inner, {}, token_weights, inputs});
  bench_.run(WeighRows{wanted, errors, token_weights, errors});
  statistics.add(bench_, inputs);
  bench_.add_gemm({inputs, errors, statistics.pull});
}

}  // namespace tailrace

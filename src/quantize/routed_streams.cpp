// The members of `Streams` that serve mixtures of experts.
#include <cmath>

#include "quantize/streams.h"

namespace tailrace {

Streams::Pieces Streams::pieces_of(const RoutedRows& routed) {
  Pieces pieces;
  if (routed.rows.empty()) return pieces;
  const auto rows = bench_.upload(routed.rows);
  const auto shares = bench_.upload(routed.shares);
  pieces.memory = {rows.memory, shares.memory};
  const auto count = static_cast<int>(routed.rows.size());
  for (int first = 0; first < count; first += plan_.rows) {
    pieces.all.push_back({0, std::min(plan_.rows, count - first), rows.data() + first, shares.data() + first});
  }
  return pieces;
}

std::optional<std::vector<RoutedRows>> Streams::route(const ExpertsSpec& spec, const Norm& norm) {
  Device& device = bench_.device();
  const auto loader = device.create_loader();
  const auto router = loader->add_matrix(spec.router, compute_type());
  const Norm own_norm = spec.router_norm ? add_norm(spec.router_norm, *loader) : norm;
  loader->load({});
  Needs needs = chunk_needs(plan_, decoder_);
  needs.matrices.push_back({router.get(), needs.rows});
  device.reserve(needs);

  const int width = router->outputs();
  const OwnedPanel results = bench_.panel(plan_.rows, width);
  std::vector<RoutedRows> routed(spec.routing.experts + (spec.shared.empty() ? 0 : 1));
  const std::vector<float> biases = spec.choice_biases ? floats_of(*spec.choice_biases) : std::vector<float>();
  const std::vector<float> scales = spec.expert_scales ? floats_of(*spec.expert_scales) : std::vector<float>();
  const RouterTerms terms{biases.empty() ? nullptr : biases.data(), scales.empty() ? nullptr : scales.data()};
  for (const SampleChunk& chunk : chunks_) {
    bench_.poll();
    const int count = chunk.batch.row_count;
    device.linear(chunk.of(memory_.quantized), *router, {results.data, DType::f32, count, width}, {.norm = &own_norm});
    const std::vector<float> scores = bench_.read(results.row_span(0, count));
    if (!std::ranges::all_of(scores, [](float score) { return std::isfinite(score); })) return {};
    for (int row = 0; row < count; ++row) {
      route_row(chunk.first_row + row, &scores[static_cast<std::size_t>(row) * width], spec.routing, terms, routed);
    }
  }
  return routed;
}

std::vector<Streams::Copies> Streams::load_copies(std::span<const SublayerSpec> originals,
                                                  const LayerTensors& tensors) {
  std::vector<AdaptedSublayer> partly_rounded;
  for (const SublayerSpec& original : originals) partly_rounded.push_back(tensors.current(original, decoder_.lora));
  std::vector<Source> sources;
  for (std::size_t index = 0; index < originals.size(); ++index) {
    sources.push_back({originals[index], decoder_.lora});
    sources.push_back({partly_rounded[index].spec, partly_rounded[index].lora});
  }
  std::vector<Loaded> loaded = load(sources);
  std::vector<Copies> copies;
  copies.reserve(originals.size());
  for (std::size_t index = 0; index < originals.size(); ++index) {
    copies.push_back(
        {originals[index], std::move(loaded[2 * index].sublayer), std::move(loaded[2 * index + 1].sublayer)});
  }
  return copies;
}

// An expert answers only for the error of its own term, since several would each cancel the residual's in full.
Statistics Streams::before_second(const Copies& expert, const RoutedRows& routed) {
  Statistics statistics = empty_second(expert.spec);
  const Batch no_batch;
  const StepContext step{bench_.device(), false, no_batch, nullptr, rope_, {}, memory_.sublayer};
  const Pieces pieces = pieces_of(routed);
  for (const Piece& piece : pieces.all) {
    const Rows wanted = gather(memory_.original, piece, memory_.terms);
    expert.original->run(step, wanted);
    const Panel after = Panel::of(gather(memory_.original, piece, memory_.errors));
    bench_.run(Gather{.from = Panel::of(wanted), .to = after, .rows = {.factors = piece.shares}, .accumulate = true});
    const Panel token_weights = weigh_tokens(after, expert.spec.input_norm);
    bench_.run(Gather{.from = token_weights, .to = token_weights, .columns = {.factors = piece.shares}});

    const Rows reached = gather(memory_.quantized, piece, memory_.errors);
    add_second(statistics, expert.partly_rounded->run(step, reached), wanted, reached);
  }
  bench_.finish();
  return statistics;
}

}  // namespace tailrace

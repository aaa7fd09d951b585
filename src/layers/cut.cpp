#include "layers/cut.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tailrace {
namespace {

// Where `MatrixSource` lets a quantised matrix be cut.
constexpr int kOutputUnit = 8;
constexpr int kInputUnit = 32;
// Whole tiles for a card's kernels.
constexpr int kDenseMlpUnit = 64;

bool is_quantised(const MatrixSource& source) { return source.slices.front().stored->format != WeightFormat::dense; }

/// Stacks these runs of the source's stacked outputs.
MatrixSource take_outputs(const MatrixSource& source, const std::vector<Share>& runs) {
  MatrixSource part{.slices = {}, .gated = source.gated};
  for (const Share& run : runs) {
    int start = 0;
    for (const MatrixSlice& slice : source.slices) {
      const int first = std::max(run.first, start);
      const int end = std::min(run.end(), start + slice.outputs);
      if (first < end) part.slices.push_back({slice.stored, slice.first_output + first - start, end - first});
      start += slice.outputs;
    }
  }
  return part;
}

AdapterSpec take_outputs(AdapterSpec adapter, const std::vector<Share>& runs) {
  adapter.expand = take_outputs(adapter.expand, runs);
  return adapter;
}

/// The ranks' products add up to the whole's, so only the one with the first inputs adds the bias.
MatrixSource take_inputs(MatrixSource source, Share run) {
  source.first_input = run.first;
  source.input_count = run.count;
  source.biased = run.first == 0;
  return source;
}

AdapterSpec take_inputs(AdapterSpec adapter, Share run) {
  adapter.reduce = take_inputs(adapter.reduce, run);
  adapter.expand.biased = adapter.reduce.biased;
  return adapter;
}

AttentionSpec cut_attention(const AttentionSpec& whole, const DecoderShape& shape, const HeadShare& heads) {
  if (heads.query.count == 0) return {};
  const auto columns = [&](int heads_before, Share share) {
    return Share{(heads_before + share.first) * shape.head_size, share.count * shape.head_size};
  };
  const std::vector<Share> qkv = {columns(0, heads.query), columns(shape.query_heads, heads.kv),
                                  columns(shape.query_heads + shape.kv_heads, heads.kv)};
  return {.norm = whole.norm,
          .qkv = take_outputs(whole.qkv, qkv),
          .output = take_inputs(whole.output, qkv.front()),
          .qkv_adapter = take_outputs(whole.qkv_adapter, qkv),
          .output_adapter = take_inputs(whole.output_adapter, qkv.front()),
          .query_norm = whole.query_norm,
          .key_norm = whole.key_norm};
}

MlpSpec cut_mlp(const MlpSpec& whole, int mlp_width, Share share) {
  if (share.count == 0) return {};
  return {.norm = whole.norm,
          .gate_up = take_outputs(whole.gate_up, {share, {mlp_width + share.first, share.count}}),
          .down = take_inputs(whole.down, share),
          .gate_adapter = take_outputs(whole.gate_adapter, {share}),
          .up_adapter = take_outputs(whole.up_adapter, {share}),
          .down_adapter = take_inputs(whole.down_adapter, share)};
}

/// All the ranks, unless quantised heads are of a size that cannot be cut everywhere.
int attention_ranks(const DecoderSpec& spec, int ranks) {
  const bool quantised = std::ranges::any_of(spec.layers, [](const LayerSpec& layer) {
    return is_quantised(layer.attention.qkv) || is_quantised(layer.attention.output);
  });
  if (!quantised) return ranks;
  if (spec.shape.head_size % kOutputUnit != 0) return 1;
  const auto cuts_well = [&](int parts) {
    for (int part = 0; part < parts; ++part) {
      if (head_share(spec.shape, part, parts).query.first * spec.shape.head_size % kInputUnit != 0) return false;
    }
    return true;
  };
  while (!cuts_well(ranks)) --ranks;
  return ranks;
}

}  // namespace

Share share_of(int total, int unit, int part, int parts) {
  const std::int64_t units = ceil_div(total, unit);
  const auto edge = [&](int index) {
    return static_cast<int>(std::min<std::int64_t>(ceil_div(units * index, parts) * unit, total));
  };
  return {edge(part), edge(part + 1) - edge(part)};
}

HeadShare head_share(const DecoderShape& shape, int rank, int ranks) {
  const int group = shape.query_heads / shape.kv_heads;
  if (ranks <= shape.kv_heads) {
    const Share kv = share_of(shape.kv_heads, 1, rank, ranks);
    return {{kv.first * group, kv.count * group}, kv};
  }
  int kv_head = 0;
  while (share_of(ranks, 1, kv_head, shape.kv_heads).end() <= rank) ++kv_head;
  const Share holders = share_of(ranks, 1, kv_head, shape.kv_heads);
  const Share query = share_of(group, 1, rank - holders.first, holders.count);
  return {{kv_head * group + query.first, query.count}, {kv_head, query.count > 0 ? 1 : 0}};
}

std::vector<int> vocabulary_edges(int vocabulary, int ranks) {
  if (const int most = ceil_div(vocabulary, kOutputUnit); ranks > most) {
    throw InvalidArgumentError(concat("A vocabulary of ", vocabulary, " tokens cannot be cut among ", ranks,
                                      " ranks. Use ", most, " at most."));
  }
  std::vector<int> edges = {0};
  for (int rank = 0; rank < ranks; ++rank) edges.push_back(share_of(vocabulary, kOutputUnit, rank, ranks).end());
  return edges;
}

DecoderSpec cut_decoder(const DecoderSpec& whole, int rank, int ranks) {
  DecoderSpec part = whole;
  if (ranks == 1) return part;
  const DecoderShape& shape = whole.shape;
  const int holders = attention_ranks(whole, ranks);
  const HeadShare heads = rank < holders ? head_share(shape, rank, holders) : HeadShare{};
  const MatrixSource& down = whole.layers.front().mlp.down;
  const Share mlp = share_of(shape.mlp_width, is_quantised(down) ? down.group_size() : kDenseMlpUnit, rank, ranks);
  const Share tokens = share_of(shape.vocabulary, kOutputUnit, rank, ranks);

  part.shape.query_heads = heads.query.count;
  part.shape.kv_heads = heads.kv.count;
  part.shape.mlp_width = mlp.count;
  for (LayerSpec& layer : part.layers) {
    layer = {cut_attention(layer.attention, shape, heads), cut_mlp(layer.mlp, shape.mlp_width, mlp)};
  }
  part.embeddings = take_outputs(whole.embeddings, {tokens});
  part.head = take_outputs(whole.head, {tokens});
  return part;
}

}  // namespace tailrace

#include "layers/cut.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "layers/experts_spec.h"

namespace tailrace {
namespace {

// Where `MatrixSource` lets a quantised matrix be cut.
constexpr int kOutputUnit = 8;
constexpr int kInputUnit = 32;
// Whole tiles for a card's kernels.
constexpr int kDenseMlpUnit = 64;
// Whole groups and blocks in every format.
constexpr int kExpertUnit = 128;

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

/// Cutting every expert by width loads the ranks evenly whatever the routing. Whole experts suit those too narrow to
/// cut nearly evenly, and those under `desc_act`, whose parts would differ in size.
bool cuts_experts_by_width(const DecoderSpec& spec, int ranks) {
  return std::ranges::all_of(spec.layers, [&](const LayerSpec& layer) {
    return !layer.mlp.experts || std::ranges::all_of(layer.mlp.experts->downs, [&](const MatrixSource& down) {
      return (down.inputs() % (kExpertUnit * ranks) == 0 || down.inputs() >= 4 * kExpertUnit * ranks) &&
             !down.slices.front().stored->input_groups;
    });
  });
}

void cut_by_width(MatrixSource& gate_up, MatrixSource& down, int rank, int ranks) {
  MlpSpec mlp;
  mlp.gate_up = gate_up;
  mlp.down = down;
  mlp = cut_mlp(mlp, down.inputs(), share_of(down.inputs(), kExpertUnit, rank, ranks));
  gate_up = std::move(mlp.gate_up);
  down = std::move(mlp.down);
}

/// Every rank routes for itself.
MlpSpec cut_experts(MlpSpec mlp, bool by_width, int rank, int ranks) {
  const auto part = std::make_shared<ExpertsSpec>(*mlp.experts);
  if (!part->shared_down.slices.empty()) cut_by_width(part->shared_gate_up, part->shared_down, rank, ranks);
  if (by_width) {
    for (int expert = 0; expert < part->routing.experts; ++expert) {
      cut_by_width(part->gate_ups[expert], part->downs[expert], rank, ranks);
    }
  } else {
    const Share own = share_of(part->routing.experts, 1, rank, ranks);
    part->first = own.first;
    for (std::vector<MatrixSource>* all : {&part->gate_ups, &part->downs}) {
      *all = std::vector(all->begin() + own.first, all->begin() + own.end());
    }
  }
  mlp.experts = part;
  return mlp;
}

Share mlp_share(const DecoderSpec& spec, int rank, int ranks) {
  const auto dense = std::ranges::find_if(spec.layers, [](const LayerSpec& layer) { return !layer.mlp.experts; });
  if (dense == spec.layers.end()) return {};
  const MatrixSource& down = dense->mlp.down;
  return share_of(spec.shape.mlp_width, is_quantised(down) ? down.group_size() : kDenseMlpUnit, rank, ranks);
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
  const Share mlp = mlp_share(whole, rank, ranks);
  const bool by_width = cuts_experts_by_width(whole, ranks);
  const Share tokens = share_of(shape.vocabulary, kOutputUnit, rank, ranks);

  part.shape.query_heads = heads.query.count;
  part.shape.kv_heads = heads.kv.count;
  part.shape.mlp_width = mlp.count;
  for (LayerSpec& layer : part.layers) {
    layer = {cut_attention(layer.attention, shape, heads), layer.mlp.experts
                                                               ? cut_experts(layer.mlp, by_width, rank, ranks)
                                                               : cut_mlp(layer.mlp, shape.mlp_width, mlp)};
  }
  part.embeddings = take_outputs(whole.embeddings, {tokens});
  part.head = take_outputs(whole.head, {tokens});
  return part;
}

}  // namespace tailrace

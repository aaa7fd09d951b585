#include "layers/attention.h"

#include <utility>

#include "layers/linear.h"

namespace tailrace {
namespace {

struct HeadShare {
  Share query;
  Share kv;
};

HeadShare head_share(const HeadShape& heads, Shard shard) {
  if (shard.rank >= shard.ranks) return {};
  const int group = heads.query_heads / heads.kv_heads;
  if (shard.ranks <= heads.kv_heads) {
    const Share kv = share_of(heads.kv_heads, 1, shard);
    return {{kv.first * group, kv.count * group}, kv};
  }
  int kv_head = 0;
  while (share_of(shard.ranks, 1, {kv_head, heads.kv_heads}).end() <= shard.rank) ++kv_head;
  const Share holders = share_of(shard.ranks, 1, {kv_head, heads.kv_heads});
  const Share query = share_of(group, 1, {shard.rank - holders.first, holders.count});
  return {{kv_head * group + query.first, query.count}, {kv_head, query.count > 0 ? 1 : 0}};
}

MatrixSource parted_by_heads(MatrixSource source, const HeadShape& heads) {
  source.input_unit = heads.head_dim;
  return source;
}

class Attention final : public Sublayer {
 public:
  Attention(const AttentionSpec& spec, Norm norm, const SublayerSetup& setup)
      : activation_type_(setup.activation_type),
        attended_width_(spec.heads.query_heads * spec.heads.head_dim),
        paged_(setup.paged),
        has_rope_(spec.has_rope),
        has_gate_(spec.has_gate),
        norm_(std::move(norm)),
        qkv_(spec.qkv, setup),
        output_(parted_by_heads(spec.output, spec.heads), setup),
        query_norm_(add_norm(spec.query_norm, setup.weights)),
        key_norm_(add_norm(spec.key_norm, setup.weights)) {}

  void declare(Needs& needs) const override {
    Arena scratch;
    carve(scratch, needs.rows);
    qkv_.declare_project(needs, scratch);
    output_.declare_add_to(needs);
  }

  Rows run(StepContext step, const Rows& residual) const override {
    const auto [qkv, attended] = carve(step.scratch, residual.count);
    qkv_.project(step, residual, norm_, qkv);
    Rope rope = has_rope_ ? step.rope : Rope{};
    rope.norms = {query_norm_.weight.get(), key_norm_.weight.get(), query_norm_.epsilon};
    step.device.attend_paged(qkv, step.batch, *step.cache, paged_, rope, attended);
    if (has_gate_) step.device.gate_rows(qkv, attended);
    output_.add_to(step, attended, residual);
    return attended;
  }

 private:
  std::pair<Rows, Rows> carve(Arena& scratch, int rows) const {
    return {scratch.take_rows(activation_type_, rows, qkv_.outputs()),
            scratch.take_rows(activation_type_, rows, attended_width_)};
  }

  DType activation_type_;
  int attended_width_;
  PagedLayer paged_;
  bool has_rope_;
  bool has_gate_;
  Norm norm_;
  Linear qkv_;
  Linear output_;
  Norm query_norm_;
  Norm key_norm_;
};

}  // namespace

std::vector<int> AttentionSpec::feeding_outputs() const {
  std::vector<int> values(output.inputs());
  for (int input = 0; input < output.inputs(); ++input) {
    const int kv_head = input / heads.head_dim / (heads.query_heads / heads.kv_heads);
    values[input] = (heads.query_heads + heads.kv_heads + kv_head) * heads.head_dim + input % heads.head_dim;
  }
  return values;
}

int AttentionSpec::usable_ranks(int ranks) const {
  if (!is_quantized(qkv) && !is_quantized(output)) return ranks;
  if (heads.head_dim % kShardOutputUnit != 0) return 1;
  const auto divides_well = [&](int parts) {
    for (int part = 0; part < parts; ++part) {
      if (head_share(heads, {part, parts}).query.first * heads.head_dim % kShardInputUnit != 0) return false;
    }
    return true;
  };
  while (!divides_well(ranks)) --ranks;
  return ranks;
}

AttentionSpec AttentionSpec::shard(Shard shard) const {
  const HeadShare own = head_share(heads, shard);
  const auto columns = [&](int heads_before, Share share) {
    return Share{(heads_before + share.first) * heads.head_dim, share.count * heads.head_dim};
  };
  AttentionSpec part = *this;
  if (shard.ranks == 1 && shard.rank == 0) return part;
  part.heads = {own.query.count, own.kv.count, heads.head_dim};
  part.qkv = take_outputs(qkv, {columns(0, own.query), columns(heads.query_heads, own.kv),
                                columns(heads.query_heads + heads.kv_heads, own.kv),
                                columns(heads.query_heads + 2 * heads.kv_heads, has_gate ? own.query : Share{})});
  part.output = take_inputs(output, columns(0, own.query));
  return part;
}

std::unique_ptr<Sublayer> AttentionSpec::create(Norm norm, const SublayerSetup& setup) const {
  return std::make_unique<Attention>(*this, std::move(norm), setup);
}

}  // namespace tailrace

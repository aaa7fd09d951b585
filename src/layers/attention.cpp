#include "layers/attention.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "device/communicator.h"
#include "device/wide_attention.h"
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

StoredTensor part_of(StoredTensor vector, Share share) {
  vector.offset += share.first * size_of(vector.type);
  vector.shape = {share.count};
  return vector;
}

class Attention final : public Sublayer {
 public:
  Attention(const AttentionSpec& spec, Norm norm, const SublayerSetup& setup)
      : activation_type_(setup.activation_type),
        attended_width_(spec.heads.query_heads * spec.heads.head_dim),
        kv_width_(spec.kv_width()),
        layer_{setup.paged, spec.heads.query_heads, spec.heads.kv_heads, spec.heads.head_dim},
        has_rope_(spec.has_rope),
        has_second_rope_(spec.has_second_rope),
        has_gate_(spec.has_gate),
        norms_values_(spec.norms_values),
        is_wide_(spec.is_wide),
        sharing_(spec.sharing),
        joint_norms_(spec.joint_norms),
        growth_(spec.query_growth),
        norm_(std::move(norm)),
        qkv_(spec.qkv, setup),
        output_(parted_by_heads(spec.output, spec.heads), setup),
        query_norm_(add_norm(spec.query_norm, setup.weights)),
        key_norm_(add_norm(spec.key_norm, setup.weights)),
        sinks_(add_if_stored(spec.sinks, setup.weights)) {
    layer_.paged.sees_whole_images = spec.sees_whole_images;
    layer_.paged.score_scale = spec.score_scale;
    layer_.paged.sinks = sinks_.get();
  }

  void declare(Needs& needs) const override {
    Arena scratch;
    carve(scratch, needs.rows);
    qkv_.declare_project(needs, scratch);
    output_.declare_add_to(needs);
    if (is_wide_) needs.wide_layers.push_back(&layer_);
    needs.has_second_rope |= has_second_rope_ && !is_wide_;
  }

  Rows run(StepContext step, const Rows& residual) const override {
    const auto [qkv, attended, mean_squares] = carve(step.scratch, residual.count);
    project(step, residual, qkv, attended);
    if (growth_.period > 0) step.device.residual_ops().grow_queries(qkv, attended_width_, step.batch.rows, growth_);
    Rope rope = !has_rope_ ? Rope{} : has_second_rope_ ? step.extras.second_rope : step.rope;
    if (joint_norms_) {
      normalize_jointly(step, qkv, mean_squares);
    } else {
      rope.norms = {query_norm_.weight.get(), key_norm_.weight.get(), query_norm_.epsilon, norms_values_};
    }
    if (is_wide_) {
      step.device.wide_ops().attend(qkv, step.batch, *step.cache, layer_, rope, attended);
    } else {
      step.device.attend_paged(qkv, step.batch, *step.cache, layer_.paged, rope, attended);
    }
    if (has_gate_) step.device.gate_rows(qkv, attended);
    output_.add_to(step, attended, residual);
    return attended;
  }

 private:
  struct Buffers {
    Rows qkv;
    Rows attended;
    Rows mean_squares;
  };

  Buffers carve(Arena& scratch, int rows) const {
    const int borrowed = sharing_ == KvSharing::borrows ? kv_width_ : 0;
    return {scratch.take_rows(activation_type_, rows, qkv_.outputs() + borrowed),
            scratch.take_rows(activation_type_, rows, attended_width_),
            scratch.take_rows(DType::f32, joint_norms_ ? rows : 0, kMeanSquaresWidth)};
  }

  // A borrower writes its lender's keys and values to the cache again, with the same bits, so no kernel need know of
  // it.
  void project(const StepContext& step, const Rows& residual, const Rows& qkv, const Rows& spare_queries) const {
    qkv_.project(step, residual, norm_, sharing_ == KvSharing::borrows ? spare_queries : qkv);
    if (sharing_ == KvSharing::none) return;
    ResidualOps& ops = step.device.residual_ops();
    const Rows lent = first_rows(step.extras.lent[layer_.paged.window != 0 ? 1 : 0], qkv.count);
    if (sharing_ == KvSharing::lends) return ops.copy_columns(qkv, attended_width_, lent, 0, kv_width_);
    ops.copy_columns(spare_queries, 0, qkv, 0, attended_width_);
    ops.copy_columns(lent, 0, qkv, attended_width_, kv_width_);
  }

  void normalize_jointly(const StepContext& step, const Rows& qkv, const Rows& mean_squares) const {
    JointNorms norms = *joint_norms_;
    norms.query = &query_norm_;
    norms.key = &key_norm_;
    step.device.residual_ops().find_mean_squares(qkv, norms, mean_squares);
    step.extras.communicator->all_reduce(mean_squares);
    step.device.residual_ops().apply_joint_norms(qkv, norms, mean_squares);
  }

  DType activation_type_;
  int attended_width_;
  int kv_width_;
  /// An ordinary layer uses `paged` alone.
  WideLayer layer_;
  bool has_rope_;
  bool has_second_rope_;
  bool has_gate_;
  bool norms_values_;
  bool is_wide_;
  KvSharing sharing_;
  std::optional<JointNorms> joint_norms_;
  QueryGrowth growth_;
  Norm norm_;
  Linear qkv_;
  Linear output_;
  Norm query_norm_;
  Norm key_norm_;
  std::shared_ptr<const Vector> sinks_;
};

}  // namespace

std::vector<int> AttentionSpec::settings() const {
  return {heads.query_heads, heads.kv_heads, window, has_rope ? 1 : 0, std::bit_cast<int>(score_scale)};
}

std::vector<int> AttentionSpec::feeding_outputs() const {
  std::vector<int> values(output.inputs());
  for (int input = 0; input < output.inputs(); ++input) {
    const int kv_head = input / heads.head_dim / (heads.query_heads / heads.kv_heads);
    values[input] = (heads.query_heads + heads.kv_heads + kv_head) * heads.head_dim + input % heads.head_dim;
  }
  return values;
}

int AttentionSpec::usable_ranks(int ranks) const {
  // Every rank that has wide heads then has ordinary ones, whose pages they share.
  if (is_wide) ranks = std::min(ranks, heads.query_heads);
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
  const Share keys = sharing == KvSharing::borrows ? Share{} : own.kv;
  part.qkv = take_outputs(qkv, {columns(0, own.query), columns(heads.query_heads, keys),
                                columns(heads.query_heads + heads.kv_heads, has_values ? keys : Share{}),
                                columns(heads.query_heads + 2 * heads.kv_heads, has_gate ? own.query : Share{})});
  part.output = take_inputs(output, columns(0, own.query));
  if (sinks) part.sinks = part_of(*sinks, own.query);
  if (joint_norms) {
    part.query_norm->weight = part_of(query_norm->weight, columns(0, own.query));
    part.key_norm->weight = part_of(key_norm->weight, columns(0, own.kv));
    part.joint_norms->query_columns = own.query.count * heads.head_dim;
    part.joint_norms->key_columns = own.kv.count * heads.head_dim;
    part.joint_norms->counts_keys = own.query.first % (heads.query_heads / heads.kv_heads) == 0;
  }
  return part;
}

std::unique_ptr<Sublayer> AttentionSpec::create(Norm norm, const SublayerSetup& setup) const {
  return std::make_unique<Attention>(*this, std::move(norm), setup);
}

}  // namespace tailrace

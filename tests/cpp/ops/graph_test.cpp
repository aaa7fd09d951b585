#include <array>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

/// A one-layer model that decodes from the tokens it samples. Sequences join at different steps, so the batch's
/// lengths, pages and padding all change under one CUDA graph. Returns every step's logits.
Table decode(Rig& rig, DType compute_type, bool as_graph) {
  constexpr int kHiddenSize = 256;
  constexpr int kVocabulary = 200;
  constexpr int kSequences = 3;
  constexpr int kSteps = 135;
  constexpr int kPagesEach = ceil_div(kSteps, kPageTokens);
  Device& device = rig.device();
  const DType type = device.activation_type(compute_type);
  const AttentionShape shape{1, 4, 2, 64, compute_type};
  const auto random_matrix = [&](Format format, int outputs) {
    return rig.load({{{RandomMatrix(format, outputs, kHiddenSize, false, outputs).stored(), 0, outputs}}},
                    compute_type);
  };
  const auto table = random_matrix({DType::f16}, kVocabulary);
  const auto to_qkv = random_matrix({DType::f16, 64}, shape.qkv_width());
  const auto to_residual = random_matrix({DType::f16, 128}, kHiddenSize);
  const Norm norm{rig.load_vector(Table(1, kHiddenSize, 2), DType::f16), 1e-5F};
  const DeviceRope rope = rig.upload_rope(RopePairing::half_split, shape.head_dim);
  const int most = device.padded_decode_count(kSequences);
  EXPECT_GE(most, kSequences);
  device.reserve(
      {most, most, most, kVocabulary, shape, {{table.get(), most}, {to_qkv.get(), most}, {to_residual.get(), most}}});
  const auto cache = device.create_cache(shape, kSequences * kPagesEach);

  DeviceBatch uploaded = rig.upload(
      {std::vector<BatchRow>(most), std::vector<BatchSequence>(most), std::vector<std::int32_t>(cache->pages())});
  const Tensor slots = rig.input(std::vector<Slot>(most));
  const Tensor outcomes = rig.input(std::vector<Slot>(most));
  const Tensor slot_uses = rig.input(std::vector<SlotUse>(most));
  const Tensor page_tokens = rig.input(std::vector<std::int32_t>(std::size_t{kPageTokens} * cache->pages()));
  const Tensor sample_rows = rig.input(std::vector<SampleRow>(most));
  const Tensor chosen = rig.input(std::vector<TokenLogprob>(most));
  const Tensor residual = rig.output(most, kHiddenSize, DType::f32);
  const Tensor qkv = rig.output(most, shape.qkv_width(), type);
  const Tensor attended = rig.output(most, shape.output_width(), type);
  const Tensor logits = rig.output(most, kVocabulary, DType::f32);
  Batch& batch = uploaded.batch;
  const SlotStep slot_step{slots.as<Slot>(),
                           slot_uses.as<SlotUse>(),
                           outcomes.as<Slot>(),
                           uploaded.rows.as<BatchRow>(),
                           uploaded.sequences.as<BatchSequence>(),
                           sample_rows.as<SampleRow>(),
                           chosen.as<TokenLogprob>()};
  batch.page_tokens = page_tokens.as<std::int32_t>();
  const auto enqueue = [&] {
    const auto used = [&](const Tensor& tensor) { return tensor.rows.slice(0, batch.row_count); };
    device.begin_step(batch, slot_step);
    device.embed(*table, 0, batch, used(residual));
    device.plan_attention(batch, *cache, rope.rope, std::array{0});
    device.linear(used(residual), *to_qkv, used(qkv), {.norm = &norm});
    device.attend_paged(used(qkv), batch, *cache, {}, rope.rope, used(attended));
    device.linear(used(attended), *to_residual, used(residual), {.accumulate = true});
    device.linear(used(residual), *table, used(logits), {.norm = &norm});
    device.sample(used(logits), batch, {.rows = sample_rows.as<SampleRow>(), .chosen = chosen.as<TokenLogprob>()});
    device.accept(batch, slot_step);
  };

  Table all_logits;
  for (int step = 0; step < kSteps; ++step) {
    HostBatch host;
    std::vector<SampleRow> rules;
    std::vector<SlotUse> uses(most);
    for (int sequence = 0; sequence < kSequences && step >= 30 * sequence; ++sequence) {
      host.add(1, step - 30 * sequence + 1, {sequence + 2 * kSequences, sequence, sequence + kSequences});
      uses[sequence] = {.slot = sequence, .draws = 1, .first_draw = sequence, .resumes = 1};
      rules.push_back({.sequence = sequence, .draw = step, .temperature = 2, .presence_penalty = 1});
    }
    const auto live = static_cast<int>(rules.size());
    const int count = live == 1 ? device.padded_decode_count(1) : most;
    for (int padding = live; padding < count; ++padding) {
      host.add_padding();
      rules.push_back({.sequence = padding});
    }
    rig.write(uploaded.rows, host.rows);
    rig.write(uploaded.sequences, host.sequences);
    rig.write(uploaded.pages, host.pages);
    rig.write(sample_rows, rules);
    rig.write(slot_uses, uses);
    batch.row_count = batch.sequence_count = batch.decode_count = count;
    if (as_graph) {
      device.run_graph(count, enqueue);
    } else {
      enqueue();
    }
    all_logits.append(rig.read(logits).slice(0, live));
  }
  return all_logits;
}

TAILRACE_OP_SUITE(Graph);

// The second type reuses the keys, so it also shows that `reserve` forgets graphs.
TEST_P(Graph, FollowsChangedDeviceData) {
  for (const DType compute_type : {DType::f16, DType::bf16}) {
    const Table direct = decode(rig(), compute_type, false);
    EXPECT_FALSE(equals(direct.slice(1, 1), direct.slice(0, 1)));
    EXPECT_TRUE(equals(decode(rig(), compute_type, true), direct)) << name_of(compute_type);
  }
}

}  // namespace
}  // namespace tailrace::ops

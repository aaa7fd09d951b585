#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "ops/rig.h"

namespace tailrace::ops {
namespace {

/// A whole layer's weights and one sequence's inputs, of which a rank has some key heads.
struct NetCase {
  NetCase(const DeltaNetShape& whole, int first, int count, bool grouped, int length)
      : all(whole),
        own{count, whole.group, whole.key_dim, whole.value_dim},
        first_key_head(first),
        by_key_head(grouped) {
    Random random(whole.channels());
    const auto table = [&](int rows, int width, float size) {
      return exact_in_every_type(random.table(rows, width, size));
    };
    filter = table(1, kFilterTaps * all.channels(), 1);
    a_log = table(1, all.value_heads(), 2);
    dt_bias = table(1, all.value_heads(), 1);
    for (float& bias : dt_bias.values) bias -= 4;
    norm = table(1, all.value_dim, 2);
    qkvz = table(length, all.channels() + all.output_width(), 2);
    gates = table(length, 2 * all.value_heads(), 3);
  }

  /// In double precision, from the definition.
  Table wanted() const {
    Table outputs(qkvz.rows, own.output_width());
    const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
    const auto filtered = [&](int token, int first, int count, double length) {
      std::vector<double> values(count);
      for (int i = 0; i < count; ++i) {
        for (int back = 0; back < kFilterTaps && back <= token; ++back) {
          values[i] += filter.at(0, (first + i + 1) * kFilterTaps - 1 - back) * qkvz.at(token - back, first + i);
        }
        values[i] *= sigmoid(values[i]);
      }
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 1e-6);
      for (double& value : values) value *= length > 0 ? length / std::sqrt(squares) : 1;
      return values;
    };
    for (int index = 0; index < own.value_heads(); ++index) {
      const int head = first_key_head * all.group + index;
      const int key_head = head / all.group;
      const int b = by_key_head ? 2 * all.group * key_head + head % all.group : head;
      const int a = b + (by_key_head ? all.group : all.value_heads());
      std::vector columns(all.value_dim, std::vector<double>(all.key_dim));
      for (int token = 0; token < qkvz.rows; ++token) {
        const auto query = filtered(token, key_head * all.key_dim, all.key_dim, 1 / std::sqrt(all.key_dim));
        const auto key = filtered(token, (all.key_heads + key_head) * all.key_dim, all.key_dim, 1);
        auto values = filtered(token, 2 * all.key_heads * all.key_dim + head * all.value_dim, all.value_dim, 0);
        const double rate =
            std::exp(a_log.at(0, head)) * std::log1p(std::exp(gates.at(token, a) + dt_bias.at(0, head)));
        const double decay = std::exp(-rate);
        for (int i = 0; i < all.value_dim; ++i) {
          std::vector<double>& column = columns[i];
          for (double& entry : column) entry *= decay;
          const double delta = sigmoid(gates.at(token, b)) *
                               (values[i] - std::inner_product(key.begin(), key.end(), column.begin(), 0.0));
          for (int row = 0; row < all.key_dim; ++row) column[row] += key[row] * delta;
          values[i] = std::inner_product(query.begin(), query.end(), column.begin(), 0.0);
        }
        const double mean = std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / all.value_dim;
        for (int i = 0; i < all.value_dim; ++i) {
          const double z = qkvz.at(token, all.channels() + head * all.value_dim + i);
          outputs.at(token, index * all.value_dim + i) =
              static_cast<float>(values[i] / std::sqrt(mean + kEpsilon) * norm.at(0, i) * z * sigmoid(z));
        }
      }
    }
    return outputs;
  }

  /// The rank's columns of some tokens.
  Table own_qkvz(int first, int count) const {
    Table rows(count, own.channels() + own.output_width());
    const int keys = all.key_heads * all.key_dim;
    const int values_each = all.group * all.value_dim;
    for (int row = 0; row < count; ++row) {
      float* next = &rows.at(row, 0);
      for (const auto& [before, each] :
           {std::pair{0, all.key_dim}, {keys, all.key_dim}, {2 * keys, values_each}, {all.channels(), values_each}}) {
        next = std::copy_n(&qkvz.at(first + row, before + first_key_head * each), own.key_heads * each, next);
      }
    }
    return rows;
  }

  static constexpr float kEpsilon = 1e-4F;
  DeltaNetShape all;
  DeltaNetShape own;
  int first_key_head;
  bool by_key_head;
  Table filter;
  Table a_log;
  Table dt_bias;
  Table norm;
  Table qkvz;
  Table gates;
};

/// Some of the case's tokens. Rows of NaN follow them, as rejected drafts.
struct NetChunk {
  int start = 0;
  int rows = 0;
  int rejected = 0;
  StateUse states = {};
};

class NetRunner {
 public:
  static constexpr int kStates = 6;

  NetRunner(Rig& rig, const NetCase& spec, DType compute_type, bool batch_invariant)
      : rig_(rig), spec_(spec), pool_{spec.own, 2, rig.device().activation_type(compute_type), kMaxDrafts} {
    Needs needs = small_needs(2 * spec.qkvz.rows, compute_type);
    needs.delta_net = spec.own;
    needs.attention.numerics.batch_invariant = batch_invariant;
    rig.device().reserve(needs);
    memory_ = rig.output(std::vector<std::uint8_t>(kStates * pool_.state_bytes(), 0xff));
    pool_.memory = memory_.memory.get();
    for (const Table* table : {&spec.filter, &spec.a_log, &spec.dt_bias, &spec.norm}) {
      vectors_.push_back(rig.load_vector(*table, DType::f32));
    }
  }

  NetRunner(const NetRunner&) = delete;
  NetRunner& operator=(const NetRunner&) = delete;
  ~NetRunner() { rig_.read_as<std::uint8_t>(memory_); }  // Checks the guard.

  /// One step, with padding after the first `decoding` chunks. Returns each chunk's outputs.
  std::vector<Table> run(const std::vector<NetChunk>& chunks, int decoding, int padding = 1) {
    HostBatch batch;
    Table qkvz;
    Table gates;
    std::vector<int> first_rows;
    int padding_row = 0;
    for (int index = 0; index <= std::ssize(chunks); ++index) {
      if (index == decoding) {
        padding_row = qkvz.rows;
        for (int count = 0; count < padding; ++count) {
          batch.add_padding();
          qkvz.append(spec_.own_qkvz(0, 1));
          gates.append(spec_.gates.slice(0, 1));
        }
      }
      if (index == std::ssize(chunks)) break;
      const NetChunk& chunk = chunks[index];
      const int rows = chunk.rows + chunk.rejected;
      first_rows.push_back(qkvz.rows);
      batch.add(rows, chunk.start + rows, std::vector<std::int32_t>(10));
      batch.sequences.back().states = chunk.states;
      if (index < decoding) batch.decode_width = std::max(batch.decode_width, rows);
      qkvz.append(spec_.own_qkvz(chunk.start, chunk.rows));
      qkvz.append(Table(chunk.rejected, qkvz.width, NAN));
      gates.append(spec_.gates.slice(chunk.start, chunk.rows));
      gates.append(Table(chunk.rejected, gates.width, NAN));
    }
    const DeviceBatch uploaded = rig_.upload(batch);
    const Tensor device_qkvz = rig_.input(qkvz, pool_.activation_type);
    const Tensor device_gates = rig_.input(gates, pool_.activation_type);
    const Tensor output = rig_.output(qkvz.rows, spec_.own.output_width(), pool_.activation_type);
    rig_.device().delta_net(device_qkvz.rows, device_gates.rows, uploaded.batch, pool_,
                            {1, spec_.first_key_head, spec_.all.key_heads, spec_.by_key_head, vectors_[0].get(),
                             vectors_[1].get(), vectors_[2].get(), vectors_[3].get(), NetCase::kEpsilon},
                            output.rows);
    const Table all = rig_.read(output);
    EXPECT_TRUE(equals(all.slice(padding_row, 1), Table(1, all.width)));
    std::vector<Table> outputs;
    outputs.reserve(chunks.size());
    for (std::size_t index = 0; index < chunks.size(); ++index)
      outputs.push_back(all.slice(first_rows[index], chunks[index].rows));
    return outputs;
  }

 private:
  Rig& rig_;
  const NetCase& spec_;
  StatePool pool_;
  Tensor memory_;
  std::vector<std::shared_ptr<const Vector>> vectors_;
};

constexpr int kNetTokens = 260;
/// Sequences whose blocks do not all fit a GPU at once.
constexpr int kCrowd = 150;

/// Unless `exact`, prompts may go in chunks, whose MMAs round their operands.
void check_delta_net(Rig& rig, const NetCase& spec, DType compute_type, bool exact) {
  NetRunner runner(rig, spec, compute_type, exact);
  const Table whole = runner.run({{0, kNetTokens, 0, {0, 0, 0, {{64, 1}, {128, 2}}}}}, 0).front();
  const Table wanted = spec.wanted();
  const float rounding = rounding_error(rig.device().activation_type(compute_type));
  Table tolerances = wanted;
  for (float& value : tolerances.values) {
    value = 3e-4F + rounding * (exact ? std::fabs(value) : 4 * std::fabs(value) + 24);
  }
  ASSERT_TRUE(matches(whole, wanted, tolerances));
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < wanted.values.size(); ++index) {
    error += std::pow(whole.values[index] - wanted.values[index], 2);
    size += std::pow(wanted.values[index], 2);
  }
  EXPECT_LT(std::sqrt(error / size), 2 * rounding + 1e-5);

  const auto expect_same = [&](const std::vector<NetChunk>& chunks, int decoding, int padding = 1) {
    const std::vector<Table> outputs = runner.run(chunks, decoding, padding);
    for (std::size_t index = 0; index < chunks.size(); ++index) {
      const NetChunk& chunk = chunks[index];
      const auto own = [&](const Table& table) { return table.slice(chunk.start, chunk.rows); };
      EXPECT_TRUE(exact ? equals(outputs[index], own(whole)) : matches(outputs[index], own(wanted), own(tolerances)))
          << chunk.rows << " rows from " << chunk.start << ", " << chunk.states.replayed << " replayed";
    }
  };
  // One sequence starts from nothing, and two from snapshots. Short chunks reach back into the source's ring.
  expect_same({{0, 1, 0, {0, 0}}, {128, 1, 0, {3, 2}}, {64, 2, 0, {4, 1}}}, 2);
  expect_same({{0, 1, 0, {0, 0, -1}}, {129, 1, 0, {3, 3}}, {66, 61, 0, {4, 4}}}, 2);
  expect_same({{126, 1, 0, {4, 4, -1}}, {1, 61, 0, {0, 0}}}, 1);
  expect_same({{127, 35, 0, {4, 4, 0, {{128, 5}}}}, {62, 2, 0, {0, 0, 0, {{}, {64, 1}}}}}, 0);
  expect_same({{128, 20, 0, {2, 5}}, {64, 5, 0, {0, 1}}}, 0);
  expect_same({{0, 63, 0, {1, 1}}, {128, 130, 0, {4, 5, 0, {{192, 2}}}}}, 0);
  expect_same({{192, 64, 0, {2, 2}}, {63, 66, 0, {1, 1}}, {258, 2, 0, {4, 4}}}, 0);
  // One row makes a snapshot.
  expect_same({{128, 63, 0, {2, 5}}}, 0);
  expect_same({{191, 1, 0, {2, 2, 0, {{192, 4}}}}}, 1);
  expect_same({{192, 3, 0, {1, 4}}}, 0);
  // A GPU defers the tokens of a large batch, which a snapshot, a prompt's chunk and a repeated row must then find.
  expect_same({{128, 54, 0, {2, 5}}}, 0);
  for (int token = 182; token < 194; ++token) {
    expect_same({{token, 1, 0, {2, 2, 0, {{token == 191 ? 192 : 0, 4}}}}}, 1, kCrowd);
    if (token == 183) expect_same({{token, 1, 0, {2, 2, -1}}}, 1, kCrowd);
  }
  expect_same({{194, 60, 0, {2, 2}}, {192, 30, 0, {1, 4}}}, 0);
  // Drafts are kept, rejected and taken back, with steps of none between.
  Random random(1);
  std::vector<NetChunk> chunks{{69, 0, 0, {0, 0}}, {130, 0, 0, {3, 3}}};
  for (int step = 0; step < 16 && !testing::Test::HasFailure(); ++step) {
    for (NetChunk& chunk : chunks) {
      const bool repeats = step > 0 && random.below(5) == 0;
      chunk.states.replayed = repeats ? -1 : std::max(chunk.rows - 1, 0);
      chunk.start += repeats ? 0 : chunk.rows;
      const int rows = repeats ? 1 : step < 2 ? kMaxDrafts + 1 : random.pick({1, 2, 4, 7});
      chunk.rejected = step < 2 ? 0 : random.below(rows);
      chunk.rows = rows - chunk.rejected;
    }
    expect_same(chunks, 2, step < 8 ? 1 : kCrowd);
  }
}

TAILRACE_OP_SUITE(DeltaNet);

TEST_P(DeltaNet, MatchesItsDefinitionAndChunksSnapshotsAndDraftsChangeNoBit) {
  for (const DType compute_type : rig().compute_types()) {
    SCOPED_TRACE(name_of(compute_type));
    check_delta_net(rig(), NetCase({2, 3, 128, 128}, 1, 1, false, kNetTokens), compute_type, true);
    const DeltaNetShape other = GetParam().cuda ? DeltaNetShape{4, 2, 128, 128} : DeltaNetShape{4, 2, 24, 40};
    check_delta_net(rig(), NetCase(other, 1, 2, true, kNetTokens), compute_type, true);
  }
}

TEST_P(DeltaNet, PromptsInChunksMatchItsDefinition) {
  if (!GetParam().cuda) GTEST_SKIP() << "The CPU takes every token by itself.";
  for (const DType compute_type : rig().compute_types()) {
    SCOPED_TRACE(name_of(compute_type));
    check_delta_net(rig(), NetCase({4, 2, 128, 128}, 1, 2, true, kNetTokens), compute_type, false);
    NetCase extreme({1, 5, 128, 128}, 0, 1, false, kNetTokens);
    // One head forgets at once, and one never does.
    extreme.a_log.at(0, 0) = 12;
    extreme.a_log.at(0, 1) = -12;
    check_delta_net(rig(), extreme, compute_type, false);
  }
}

TEST_P(DeltaNet, RowsAreGatedByTheLastColumns) {
  Random random(1);
  const Table gates = exact_in_every_type(random.table(5, 3000, 20));
  const Table rows = exact_in_every_type(random.table(5, 1096, 1));
  Table wanted = rows;
  for (int row = 0; row < rows.rows; ++row) {
    for (int i = 0; i < rows.width; ++i)
      wanted.at(row, i) /= 1 + std::exp(-gates.at(row, gates.width - rows.width + i));
  }
  for (const DType compute_type : rig().compute_types()) {
    const DType type = rig().device().activation_type(compute_type);
    const Tensor device_gates = rig().input(gates, type);
    const Tensor output = rig().output(rows, type);
    rig().device().gate_rows(device_gates.rows, output.rows);
    EXPECT_TRUE(matches(rig().read(output), wanted, Table(rows.rows, rows.width, rounding_error(type))));
  }
}

}  // namespace
}  // namespace tailrace::ops

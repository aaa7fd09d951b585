// What several ranks need of a device: parts of matrices, loading together, and the communicator.
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <future>
#include <latch>

#include "base/error.h"
#include "cpu/cpu_device.h"
#include "cuda/cuda_device.h"
#include "cuda/ranks/transports.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(Ranks);

/// Ranks that share the CPU or GPU 0.
struct Team {
  Team(const Target& target, int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      rigs.push_back(std::make_unique<Rig>(target.cuda ? cuda::create_device(0, target.path, {})
                                                       : cpu::create_device(target.path, 1)));
      devices.push_back(&rigs.back()->device());
      devices.back()->reserve(small_needs(1, DType::f16));
    }
    links = target.cuda ? cuda::create_communicators(devices, {.ranks = ranks}, {}) : cpu::create_communicators(ranks);
  }

  /// Runs `work` for every rank at once.
  void run(const CommunicatorLimits& needs, const std::function<void(int, Rig&, Communicator&)>& work) {
    for (const auto& link : links.ranks) link->reserve(needs);
    std::vector<std::future<void>> threads;
    threads.reserve(rigs.size());
    for (int rank = 0; rank < std::ssize(rigs); ++rank) {
      threads.push_back(std::async(std::launch::async, [&, rank] {
        try {
          work(rank, *rigs[rank], *links.ranks[rank]);
        } catch (const std::exception& error) {
          links.ranks[rank]->abort(error.what());
          throw;
        }
      }));
    }
    for (std::future<void>& thread : threads) thread.get();
  }

  std::vector<std::unique_ptr<Rig>> rigs;
  std::vector<Device*> devices;
  Communicators links;
};

Table table_of(int rank, int rows, int width) { return Random(rank + 1).table(rows, width, 100); }

/// `source` is one slice of `stored`.
void check_gemm(Rig& rig, const Matrix& matrix, const MatrixSource& source, const RandomMatrix& stored, int rows) {
  Random random(rows);
  const Table input = exact_in_8_bits(random, rows, source.inputs());
  const MatrixSlice& slice = source.slices.front();
  Table wanted(rows, slice.outputs);
  Table tolerances(rows, slice.outputs);
  const DType type = rig.device().activation_type(DType::f16);
  for (int output = 0; output < slice.outputs; ++output) {
    std::vector<double> weights(input.width);
    for (int i = 0; i < input.width; ++i)
      weights[i] = stored.weight(slice.first_output + output, source.first_input + i);
    for (int row = 0; row < rows; ++row) {
      double sum = source.biased ? stored.bias(slice.first_output + output) : 0;
      double size = std::abs(sum);
      for (int i = 0; i < input.width; ++i) {
        sum += weights[i] * input.at(row, i);
        size += std::abs(weights[i] * input.at(row, i));
      }
      wanted.at(row, output) = static_cast<float>(sum);
      tolerances.at(row, output) = static_cast<float>(2 * size) * rounding_error(type);
    }
  }
  Needs needs = small_needs(rows, DType::f16);
  needs.matrices = {{&matrix, rows}};
  rig.device().reserve(needs);
  const Tensor given = rig.input(input, type);
  const Tensor output = rig.output(rows, slice.outputs, DType::f32);
  rig.device().linear(given.rows, matrix, output.rows, {});
  EXPECT_TRUE(matches(rig.read(output), wanted, tolerances)) << rows << " rows";
}

TEST_P(Ranks, AMatrixTakesARunOfItsInputs) {
  for (const Format format : {Format{}, {DType::f16, 128}, {DType::f16, 128, WeightFormat::gptq, 1}}) {
    const RandomMatrix stored(format, 136, 896, true, 1);
    for (const auto& [first, count] : {std::pair{0, 448}, {448, 448}, {256, 384}, {96, 160}, {864, 32}}) {
      SCOPED_TRACE(concat(format.packing == WeightFormat::gptq ? "GPTQ " : "", "groups of ", format.group_size, ", ",
                          count, " inputs from ", first));
      const MatrixSource source{
          .slices = {{stored.stored(), 8, 120}}, .first_input = first, .input_count = count, .biased = first == 0};
      const auto matrix = rig().load(source, DType::f16);
      ASSERT_EQ(matrix->inputs(), count);
      for (const int rows : {1, 30, 300}) check_gemm(rig(), *matrix, source, stored, rows);
    }
  }
}

class CountingSource final : public ByteSource {
 public:
  explicit CountingSource(std::shared_ptr<const ByteSource> bytes) : bytes_(std::move(bytes)) {}

  const std::string& name() const override { return bytes_->name(); }
  std::uint64_t size() const override { return bytes_->size(); }
  std::span<const std::byte> map() const override { return bytes_->map(); }
  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    bytes_read_ += destination.size();
    bytes_->read(offset, destination);
  }
  std::uint64_t bytes_read() const { return bytes_read_; }

 private:
  std::shared_ptr<const ByteSource> bytes_;
  mutable std::atomic<std::uint64_t> bytes_read_ = 0;
};

TEST_P(Ranks, LoadingTogetherReadsEachByteOnce) {
  constexpr int kRanks = 3;
  const Team team(GetParam(), kRanks);
  for (const int group_size : {0, 128}) {
    const RandomMatrix by_inputs({DType::f16, group_size}, 64, 768, true, 1);
    const RandomMatrix repeated({DType::f16, group_size}, 64, 256, true, 2);
    StoredTensor norm = store(table_of(0, 1, 256), DType::f32);
    std::vector<StoredTensor*> tensors = {&norm};
    for (StoredMatrix* stored : {by_inputs.stored().get(), repeated.stored().get()}) {
      tensors.insert(tensors.end(), {&stored->weight, &*stored->bias});
      if (group_size > 0) tensors.insert(tensors.end(), {&stored->zeros, &stored->scales});
    }
    std::uint64_t stored_bytes = 0;
    for (StoredTensor* tensor : tensors) {
      tensor->source = std::make_shared<CountingSource>(tensor->source);
      stored_bytes += tensor->bytes();
    }

    struct RankPart {
      std::unique_ptr<WeightLoader> loader;
      MatrixSource shard;
      std::shared_ptr<const Matrix> shard_matrix;
      std::shared_ptr<const Matrix> whole_matrix;
      std::shared_ptr<const Vector> vector;
    };
    const MatrixSource whole{{{repeated.stored(), 0, 64}}};
    const std::vector<int> edges = {0, 192, 512, 768};
    std::vector<RankPart> parts(kRanks);
    std::vector<WeightLoader*> peers;
    for (int rank = 0; rank < kRanks; ++rank) {
      RankPart& part = parts[rank];
      part.loader = team.rigs[rank]->device().create_loader();
      part.shard = {{{by_inputs.stored(), 0, 64}}, false, edges[rank], edges[rank + 1] - edges[rank], rank == 0};
      part.shard_matrix = part.loader->add_matrix(part.shard, DType::f16);
      part.whole_matrix = part.loader->add_matrix(whole, DType::f16);
      part.vector = part.loader->add_vector(norm);
      if (rank > 0) peers.push_back(part.loader.get());
    }
    std::pair<std::uint64_t, std::uint64_t> last_report;
    parts[0].loader->load_with(peers, [&](std::uint64_t read, std::uint64_t in_all) { last_report = {read, in_all}; });

    EXPECT_EQ(last_report.first, last_report.second);
    EXPECT_THAT(last_report.second, testing::AllOf(testing::Gt(stored_bytes * 9 / 10), testing::Le(stored_bytes)));
    for (const StoredTensor* tensor : tensors) {
      EXPECT_LE(static_cast<const CountingSource&>(*tensor->source).bytes_read(), tensor->bytes());
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      Rig& own = *team.rigs[rank];
      check_gemm(own, *parts[rank].shard_matrix, parts[rank].shard, by_inputs, 2);
      check_gemm(own, *parts[rank].whole_matrix, whole, repeated, 2);
      const Tensor filled = own.output(1, 256, DType::f32);
      own.device().fill_rows(*parts[rank].vector, filled.rows);
      EXPECT_TRUE(equals(own.read(filled), table_of(0, 1, 256)));
    }
  }
}

TEST_P(Ranks, AllReduceSumsInRankOrder) {
  constexpr int kWidth = 904;
  for (const int ranks : {2, 3, 8}) {
    Team(GetParam(), ranks).run({.rows = 77, .width = kWidth}, [&](int rank, Rig& own, Communicator& link) {
      for (const int rows : {1, 77, 2}) {
        Table wanted = table_of(0, rows, kWidth);
        for (int other = 1; other < ranks; ++other) {
          const Table term = table_of(other, rows, kWidth);
          for (std::size_t i = 0; i < term.values.size(); ++i) wanted.values[i] += term.values[i];
        }
        const Tensor sums = own.output(table_of(rank, rows, kWidth), DType::f32);
        link.all_reduce(sums.rows);
        EXPECT_TRUE(equals(own.read(sums), wanted)) << "rank " << rank << " of " << ranks;
      }
    });
  }
}

TEST_P(Ranks, UnevenColumnsJoin) {
  const std::vector<int> edges = {0, 344, 680, 1001};
  const CommunicatorLimits needs{.joined_rows = 5, .joined_width = 1001, .part_width = 344};
  Team(GetParam(), 3).run(needs, [&](int rank, Rig& own, Communicator& link) {
    for (const int rows : {5, 1}) {
      const Table wanted = table_of(0, rows, edges.back());
      Table part(rows, edges[rank + 1] - edges[rank]);
      for (int row = 0; row < rows; ++row) std::copy_n(&wanted.at(row, edges[rank]), part.width, &part.at(row, 0));
      const Tensor given = own.input(part, DType::f32);
      const Tensor whole = own.output(rows, edges.back(), DType::f32);
      link.join_columns(given.rows, edges, whole.rows);
      EXPECT_TRUE(equals(own.read(whole), wanted)) << "rank " << rank;
    }
  });
}

TEST_P(Ranks, RowsPassRoundTheRing) {
  constexpr int kWidth = 64;
  const std::vector<int> sent_rows = {3, 0, 5};
  Team(GetParam(), 3).run({.passed_values = std::size_t{5} * kWidth}, [&](int rank, Rig& own, Communicator& link) {
    const int previous = (rank + 2) % 3;
    const Tensor sent = own.input(table_of(rank, 5, kWidth), DType::f32);
    const Tensor received = own.output(Table(5, kWidth), DType::f32);
    link.pass_on(sent.rows.slice(0, sent_rows[rank]), received.rows.slice(0, sent_rows[previous]));
    Table wanted = table_of(previous, 5, kWidth);
    std::fill(wanted.values.begin() + std::ptrdiff_t{kWidth} * sent_rows[previous], wanted.values.end(), 0.0F);
    EXPECT_TRUE(equals(own.read(received), wanted)) << "rank " << rank;
  });
}

/// A link that loses the last row of one kind of call, though only of a large one.
class LossyLink final : public Communicator {
 public:
  LossyLink(std::unique_ptr<Communicator> sound, int lossy_call) : sound_(std::move(sound)), lossy_call_(lossy_call) {}

  int rank() const override { return sound_->rank(); }
  int ranks() const override { return sound_->ranks(); }
  bool fits_in_graphs() const override { return false; }
  std::size_t scratch_bytes(const CommunicatorLimits& needs) const override { return sound_->scratch_bytes(needs); }
  void reserve(const CommunicatorLimits& needs) override { sound_->reserve(needs); }
  void all_reduce(const Rows& rows) override { sound_->all_reduce(arriving(rows, 0)); }
  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    sound_->join_columns(arriving(part, 1), edges, arriving(whole, 1));
  }
  void pass_on(const Rows& sent, const Rows& received) override {
    sound_->pass_on(arriving(sent, 2), arriving(received, 2));
  }
  void abort(const std::string& reason) override { sound_->abort(reason); }

 private:
  Rows arriving(const Rows& rows, int call) const {
    return call == lossy_call_ && rows.bytes() > std::size_t{1} << 20U ? rows.slice(0, rows.count - 1) : rows;
  }

  std::unique_ptr<Communicator> sound_;
  int lossy_call_;
};

TEST_P(Ranks, AProbeFindsALinkThatLosesData) {
  if (GetParam().is_vector()) GTEST_SKIP() << "The CPU's paths share one communicator.";
  for (const int lossy_call : {-1, 0, 1, 2}) {
    Team team(GetParam(), 3);
    for (auto& link : team.links.ranks) link = std::make_unique<LossyLink>(std::move(link), lossy_call);
    EXPECT_EQ(cuda::carries_data(team.devices, team.links), lossy_call < 0) << lossy_call;
  }
}

TEST_P(Ranks, RowsCanTravelThroughTheHost) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU's rows are there already.";
  setenv("TAILRACE_TRANSPORT", "host", 1);
  Team team(GetParam(), 3);
  unsetenv("TAILRACE_TRANSPORT");
  const CommunicatorLimits needs{.rows = 2, .width = 64};
  EXPECT_GT(team.links.ranks[0]->scratch_bytes(needs), 0) << "the ranks read each other's memory";
  EXPECT_TRUE(cuda::carries_data(team.devices, team.links));
  team.run(needs, [&](int rank, Rig& own, Communicator& link) {
    const Tensor sums = own.output(Table(2, 64, static_cast<float>(rank)), DType::f32);
    for (int call = 0; call < 5; ++call) link.all_reduce(sums.rows);
    EXPECT_TRUE(equals(own.read(sums), Table(2, 64, 243)));
  });
}

TEST(Transports, TheFirstThatJoinsIsTakenAndTheOthersAreExplained) {
  const auto failing = [](const char* cause) -> cuda::Transport {
    return {"badly", [cause]() -> Communicators { throw DeviceError(cause); }};
  };
  const cuda::Transport sound{"through host memory", [] { return cpu::create_communicators(2); }};
  EXPECT_EQ(cuda::join_by_first({sound, failing("Unused.")}).warning, "");
  const Communicators last = cuda::join_by_first({failing("No NCCL."), failing("Copies corrupt data."), sound});
  EXPECT_EQ(last.ranks.size(), 2);
  EXPECT_THAT(last.warning, testing::MatchesRegex("No NCCL. Copies corrupt data. .* through host memory.*"));
  EXPECT_THAT(
      [&] {
        cuda::join_by_first({failing("One."), failing("Two.")});
      },
      testing::ThrowsMessage<DeviceError>(testing::StrEq("One. Two.")));
}

TEST_P(Ranks, AnAbortEndsPendingAndLaterCalls) {
  std::latch prepared(3);
  Team(GetParam(), 3).run({.rows = 1, .width = 8}, [&](int rank, Rig& own, Communicator& link) {
    const Tensor sums = own.output(Table(1, 8), DType::f32);
    prepared.arrive_and_wait();
    if (rank == 1) {
      link.abort("the first reason");
      link.abort("a later one");
    }
    const auto reduce = [&] {
      link.all_reduce(sums.rows);
      own.read(sums);
    };
    for (int call = 0; call < 2; ++call) {
      EXPECT_THAT(reduce, testing::ThrowsMessage<DeviceError>(testing::HasSubstr("the first reason")));
    }
  });
}

}  // namespace
}  // namespace tailrace::ops

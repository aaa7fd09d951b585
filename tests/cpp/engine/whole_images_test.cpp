// Images whose rows see each other both ways.
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "engine/simulation.h"

namespace tailrace {
namespace {

/// Its pictures are whole, with a row for each tile.
SequenceSpec with_whole_images(int length, int max_new_tokens, const std::vector<RowSpan>& images) {
  SequenceSpec spec = spec_of(counting(length), max_new_tokens);
  spec.streams = spec.images.seen_whole = true;
  spec.images.rows.assign(length, -1);
  spec.page_contexts.resize(ceil_div(length, kPageTokens));
  int next_row = kSeparatorRows;
  for (const RowSpan image : images) {
    spec.images.tiles.push_back({std::to_string(image.count), image.count, image.count});
    spec.page_contexts[image.first / kPageTokens].append(1000 * (image.first % kPageTokens) + image.count, 'x');
    for (int row = image.first; row < image.end(); ++row) spec.images.rows[row] = next_row++;
  }
  return spec;
}

SchedulerLimits limits_with_images(int prompt_rows, int pages) {
  return {4, prompt_rows, pages, pages, true, {2 * prompt_rows, 1, prompt_rows, prompt_rows}, {0, 100}, 2048};
}

std::vector<int> chunks_of(Simulation& run, RequestId id) {
  std::vector<int> sizes;
  while (!run.requests[id].ended && run.step()) {
    for (const Chunk& chunk : run.plan.chunks) {
      if (chunk.request == id) sizes.push_back(chunk.rows);
    }
  }
  return sizes;
}

TEST(WholeImages, AChunkEndsAheadOfAnImageThatItCannotHold) {
  Simulation run(limits_with_images(100, 40), false);
  EXPECT_EQ(chunks_of(run, run.add(with_whole_images(300, 1, {{1, 100}, {120, 81}, {201, 60}}))),
            (std::vector{1, 100, 100, 99}));
  SequenceSpec causal = with_whole_images(300, 1, {{2, 100}});
  causal.images.seen_whole = false;
  EXPECT_EQ(chunks_of(run, run.add(causal)), (std::vector{100, 100, 100}));
}

TEST(WholeImages, AnImageOverrulesThePaceOfAStream) {
  Simulation run(limits_with_images(1200, 80), false, [](int /*start*/, int rows) { return rows / 100.0; });
  run.add(with_whole_images(5, 50, {}));
  run.step();
  EXPECT_EQ(chunks_of(run, run.add(with_whole_images(1800, 1, {{10, 1120}}))), (std::vector{10, 1120, 511, 159}));
}

TEST(WholeImages, EveryRowSeesTheEndOfItsImageInARandomWorkload) {
  std::int64_t preemptions = 0;
  int resumed_within = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    Simulation run(limits_with_images(150 + below(200), 13 + below(3)), seed % 2 == 0);
    std::vector<std::vector<RowSpan>> images;
    for (int request = 0; request < 12; ++request) {
      // Few choices, so that prefixes are shared.
      std::vector<RowSpan>& own = images.emplace_back();
      int end = 0;
      for (int count = below(4); count > 0; --count) {
        end = own.emplace_back(end + 31 * below(2), 1 + 149 * below(3) / 2).end();
      }
      run.add(with_whole_images(end + 1 + below(40), 1 + below(500), own));
    }
    while (run.step() && !HasFailure()) {
      auto ahead = run.plan.sees_ahead.begin();
      for (const Chunk& chunk : run.plan.chunks) {
        std::vector<int> wanted(chunk.rows);
        for (const RowSpan image : images[chunk.request]) {
          ASSERT_FALSE(chunk.end() > image.first && chunk.end() < image.end()) << "seed " << seed;
          resumed_within += chunk.start > image.first && chunk.start < image.end() ? 1 : 0;
          for (int row = std::max(image.first, chunk.start); row < std::min(image.end(), chunk.end()); ++row) {
            wanted[row - chunk.start] = image.end() - 1 - row;
          }
        }
        ASSERT_EQ(std::vector(ahead, ahead + chunk.rows), wanted) << "seed " << seed;
        ahead += chunk.rows;
      }
    }
    run.finish();
    preemptions += run.scheduler.preemptions();
  }
  EXPECT_GT(preemptions, 10);
  EXPECT_GT(resumed_within, 10);
}

}  // namespace
}  // namespace tailrace

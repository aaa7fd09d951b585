// Images through the loop that runs ahead: the tower, the tiles' pool and Partial LoRA.
#include <bit>
#include <iomanip>
#include <numeric>
#include <random>

#include "base/sip_hash.h"
#include "engine/engine_rig.h"

namespace tailrace {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr ImageLayout kLayout{.tile_size = 336, .side = 12, .stitched = true};

std::shared_ptr<const Picture> picture_of(int width, int height, unsigned seed = 0, std::uint8_t last_byte = 0) {
  std::minstd_rand random(seed + 1);
  std::vector<std::uint8_t> pixels(std::size_t{3} * width * height);
  for (std::uint8_t& value : pixels) value = static_cast<std::uint8_t>(random());
  pixels.back() = last_byte;
  return std::make_shared<Picture>(pixels, width, height);
}

std::shared_ptr<const Picture> tiles_of(TileGrid grid, unsigned seed = 0, std::uint8_t last_byte = 0) {
  return picture_of(grid.columns * kLayout.tile_size, grid.rows * kLayout.tile_size, seed, last_byte);
}

/// Each picture is followed by `text_after` tokens.
Request request_with(const std::vector<std::shared_ptr<const Picture>>& pictures, int text_before, int text_after,
                     int max_new_tokens) {
  Request request = request_of(text_before, max_new_tokens);
  request.output_logits = OutputRows::generation;
  for (const auto& picture : pictures) {
    request.images.push_back({static_cast<int>(request.prompt.size()), picture});
    request.prompt.resize(request.prompt.size() + kLayout.rows(kLayout.grid_of(picture->width(), picture->height())));
    move_to_end(request.prompt, request_of(text_after, 0).prompt);
  }
  return request;
}

class Images : public EngineRig {
 protected:
  Images() : EngineRig(write_tiny_vision_model) {}

  std::unique_ptr<Engine> open_with_tiles(int batch, int slots, int sequences, int prompt_rows, double pages) {
    options.max_tile_batch = batch;
    options.tile_cache_size = slots;
    return open(sequences, prompt_rows, pages);
  }
};

INSTANTIATE_TEST_SUITE_P(Paces, Images, testing::Values(Pace::latest, Pace::earliest));

TEST_P(Images, GiveTheSameBitsInACrowdChunkedOrCached) {
  std::mt19937 random(2);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const std::array pictures{tiles_of({1, 1}), tiles_of({2, 1}), tiles_of({1, 2}), tiles_of({1, 1}, 1)};
  std::vector<Request> requests;
  for (int index = 0; index < 14; ++index) {
    std::vector<std::shared_ptr<const Picture>> chosen(index % 4 == 1 ? 0 : 1 + index % 5 / 4);
    for (auto& picture : chosen) picture = pictures.at(below(4));
    const int text_before = std::array{0, 70, 300}.at(chosen.empty() ? 1 + below(2) : below(3));
    Request& request = requests.emplace_back(request_with(chosen, text_before, below(2) * 9, 1 + below(220)));
    if (text_before == 70) request.embeddings = {{3, 2, kTinyWidth, std::make_shared<std::vector<float>>(128, 0.5F)}};
  }
  const std::vector<Update> expected = run_alone_in_step(requests);

  for (const auto& [batch, slots, sequences, prompt_rows, pages] :
       {std::array{0, 0, 14, 4000, 200}, {2, 3, 6, 101, 24}, {1, 2, 4, 900, 24}}) {
    SCOPED_TRACE(sequences);
    probe.steps = 0;
    const auto engine = open_with_tiles(batch, slots, sequences, prompt_rows, pages);
    const std::vector<Update> found = run(*engine, requests);
    for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
    EXPECT_EQ(engine->stats().pages_in_use, 0);
  }
}

TEST_P(Images, GiveTheSameBitsWhenPreempted) {
  std::vector<Request> requests;
  requests.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) requests.push_back(request_with({tiles_of({2, 1}, seed)}, 2, 2, 250));
  const std::vector<Update> expected = run_alone_in_step(requests);
  // With few slots, a preempted request must encode its image again.
  for (const int slots : {2, 12}) {
    probe.steps = 0;
    options.enable_prefix_caching = slots == 12;
    const auto engine = open_with_tiles(0, slots, 4, 200, 19);
    const std::vector<Update> found = run(*engine, requests);
    for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
    EXPECT_GT(engine->stats().preemptions, 0);
    EXPECT_EQ(engine->stats().tiles_encoded > 12, slots == 2);
  }
}

TEST_P(Images, KeepTheirAdapterInStepsOfOneRowAndFinishWithOneSlot) {
  const std::vector requests{request_with({tiles_of({2, 1})}, 2, 0, 5), request_with({}, 2, 0, 600)};
  const std::vector<Update> expected = run_alone_in_step(requests);
  const std::vector<Update> found = run(*open_with_tiles(0, 1, 2, 1, 30), requests);
  for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
  EXPECT_GT(probe.graph_launches, 100);
}

TEST_P(Images, AreKnownByTheirPixels) {
  const auto engine = open(4, 1000, 100);
  const auto counts_after = [&](const Request& request) {
    const EngineStats before = engine->stats();
    const Update update = run(*engine, {request})[0];
    const EngineStats after = engine->stats();
    return std::array<std::int64_t, 3>{after.tiles_encoded - before.tiles_encoded,
                                       after.tiles_reused - before.tiles_reused, update.cached_tokens};
  };
  EXPECT_THAT(counts_after(request_with({tiles_of({2, 1})}, 70, 70, 1)), ElementsAre(3, 0, 0));
  EXPECT_THAT(counts_after(request_with({tiles_of({2, 1})}, 70, 70, 1)), ElementsAre(0, 0, 576));
  EXPECT_THAT(counts_after(request_with({tiles_of({2, 1})}, 71, 70, 1)), ElementsAre(0, 3, 64));
  EXPECT_THAT(counts_after(request_with({tiles_of({2, 1}, 0, 1)}, 70, 70, 1)), ElementsAre(3, 0, 64));
  EXPECT_THAT(counts_after(request_with({tiles_of({1, 2})}, 70, 70, 1)), ElementsAre(3, 0, 64));
  Request salted = request_with({tiles_of({2, 1})}, 70, 70, 1);
  salted.cache_salt = "another user";
  EXPECT_THAT(counts_after(salted), ElementsAre(3, 0, 0));
}

TEST_P(Images, RunInOneStepWithNoWaitForTheHost) {
  const auto engine = open(4, 8192, 100);
  probe.uploads = probe.unstaged_uploads = 0;
  probe.bytes_uploaded = 0;
  const auto picture = tiles_of({3, 2});
  run(*engine, {request_with({picture}, 5, 5, 3)});
  EXPECT_EQ(probe.steps, 3);
  EXPECT_EQ(probe.steps_ahead, 2);
  EXPECT_EQ(probe.uploads, 4);
  EXPECT_EQ(probe.unstaged_uploads, 0);
  EXPECT_LT(probe.bytes_uploaded, picture->pixels().size() * 11 / 10);
}

TEST_P(Images, CostTextRowsNothing) {
  const auto engine = open(4, 8192, 100);
  run(*engine, {request_with({}, 400, 0, 3)});
  EXPECT_EQ(probe.adapted_rows, 0);
  run(*engine, {request_with({tiles_of({1, 1})}, 700, 300, 3)});
  const int gemms = 2 * 4;
  EXPECT_EQ(probe.adapted_rows, gemms * kLayout.rows({1, 1}));
}

TEST_P(Images, NeverHoldUpADecodingSequence) {
  const auto engine = open_with_tiles(1, 0, 4, 8192, 100);
  run(*engine, {request_with({tiles_of({3, 2})}, 5, 5, 1), request_with({}, 5, 0, 7)});
  EXPECT_EQ(engine->stats().tiles_encoded, 7);
  EXPECT_EQ(engine->stats().steps, 7);
}

TEST_P(Images, AreReleasedOnCancellation) {
  const auto engine = open_with_tiles(1, 2, 4, 50, 100);
  const auto picture = tiles_of({3, 2});
  Request trigger = request_with({}, 5, 0, 3);
  trigger.stream = true;
  const std::vector<RequestId> ids = engine->submit({trigger, request_with({picture}, 5, 5, -1)});
  const std::vector<Update> found = await(*engine, ids, [&](const Update&) { engine->cancel(ids[1]); });
  EXPECT_EQ(found[1].finish_reason, FinishReason::abort);
  const Request again = request_with({tiles_of({3, 2})}, 5, 5, 4);
  expect_same(run(*engine, {again})[0], run_alone_in_step({again})[0]);
  EXPECT_EQ(engine->stats().pages_in_use, 0);
  EXPECT_EQ(picture.use_count(), 1);
}

TEST_P(Images, FailAloneWhenTheyDoNotFit) {
  const auto engine = open(4, 1000, 100);
  const auto refusal = [&](const std::vector<ImageSpan>& images) {
    Request request = request_of(700, 2);
    request.images = images;
    const std::vector<Update> found = run(*engine, {request, request_of(5, 2)});
    EXPECT_EQ(found[0].error, ErrorCode::invalid_request);
    EXPECT_EQ(found[1].finish_reason, FinishReason::length);
    return found[0].error_message;
  };
  const auto tile = tiles_of({1, 1});
  EXPECT_THAT(refusal({{0, picture_of(336, 335)}}), HasSubstr("336 x 335 pixels"));
  EXPECT_THAT(refusal({{-1, tile}}), HasSubstr("outside the prompt of 700"));
  EXPECT_THAT(refusal({{388, tile}}), HasSubstr("313 image rows from token 388 lie outside"));
  EXPECT_THAT(refusal({{0, tile}, {312, tile}}), HasSubstr("overlap others at token 312"));
  EXPECT_THAT(refusal({{0, tiles_of({13, 5})}}),
              HasSubstr("65 tiles, but the memory set aside for one image holds 64"));
  EXPECT_THROW(Picture({}, 0, 0), InvalidArgumentError);
}

TEST_P(Images, AreRefusedByTheLanguageModelAlone) {
  const Request text = request_with({}, 80, 0, 5);
  const Update expected = run_alone_in_step({text})[0];
  EXPECT_FALSE(model.decoder.lora.image.pairs.empty());
  model = open_model(folder.path(), {.language_model_only = true});
  const auto engine = open(4, 1000, 100);
  EXPECT_EQ(engine->info().variant, "4khd");
  EXPECT_FALSE(engine->info().vision);
  EXPECT_TRUE(model.decoder.lora.image.pairs.empty());
  const std::vector<Update> found = run(*engine, {text, request_with({tiles_of({1, 1})}, 1, 1, 1)});
  expect_same(found[0], expected);
  EXPECT_THAT(found[1].error_message, HasSubstr("without a vision tower"));
}

TEST_P(Images, TakeWhatThePlanSaysAndLessWhenMemoryIsShort) {
  EXPECT_GE(open(16, 500, 100)->info().vision.value().limits.batch, 25);
  probe.bytes_allocated = 0;
  probe.free_bytes = 150'000'000;
  const auto engine = open(16, 500, 0.9999);
  EXPECT_LT(engine->info().vision.value().limits.batch, 25);
  EXPECT_LE(probe.bytes_allocated + engine->info().weight_bytes, probe.free_bytes);
  EXPECT_GT(probe.bytes_allocated + engine->info().weight_bytes, probe.free_bytes * 99 / 100);
}

TEST(ImageLayout, CountsThePublishedRows) {
  EXPECT_EQ(kLayout.rows({6, 4}), 3661);
  EXPECT_EQ(kLayout.rows({9, 6}), 8005);
  EXPECT_EQ((ImageLayout{560, 20, true}).rows({1, 1}), 841);
  EXPECT_EQ((ImageLayout{448, 16, false}).rows({7, 1}), 1792);
}

TEST(EncoderCache, EvictsTheTileUnusedLongestButNoneOfThisStep) {
  EncoderCache pool({.slots = 2, .rows = 1, .batch = 2, .picture_area = 4});
  const auto claim = [&](const char* key, int area = 1) {
    const auto result = pool.claim({key, area});
    return result ? concat(result->is_new ? "new " : "old ", result->slot) : "none";
  };
  pool.begin_step();
  EXPECT_THAT((std::array{claim("a", 4), claim("b", 4), claim("b"), claim("c")}),
              ElementsAre("new 0", "none", "new 1", "none"));
  pool.begin_step();
  EXPECT_THAT((std::array{claim("a"), claim("c"), claim("b")}), ElementsAre("old 0", "new 1", "none"));
}

TEST(EncoderCache, GivesAWholePictureTheRunOfSlotsUnusedLongest) {
  EncoderCache pool({.slots = 10, .rows = 1, .batch = 9, .picture_area = 9});
  const auto step = [&](std::initializer_list<std::pair<const char*, int>> pictures) {
    pool.begin_step();
    std::string found;
    for (const auto& [key, tiles] : pictures) {
      const auto result = pool.claim({key, tiles, tiles});
      found += result ? concat(result->is_new ? "+" : "=", result->slot) : "-";
    }
    return found;
  };
  EXPECT_EQ(step({{"a", 3}, {"b", 2}, {"c", 4}, {"d", 1}}), "+0+3+5-");
  // "b" parts the free slots, and a refusal evicts nothing.
  EXPECT_EQ(step({{"b", 2}, {"e", 6}, {"a", 3}}), "=3-=0");
  EXPECT_EQ(step({{"f", 5}, {"b", 2}}), "+5=3");
  EXPECT_EQ(step({{"g", 9}}), "+0");
  EXPECT_EQ(step({{"d", 1}, {"f", 5}, {"g", 9}}), "+9+0-");
}

// The expected values are OpenSSL's.
TEST(SipHash, GivesTheKnownValues) {
  const auto hash_of_first = [](int count) {
    std::vector<std::uint8_t> bytes(count);
    std::iota(bytes.begin(), bytes.end(), 0);
    std::string text;
    for (const int byte :
         std::bit_cast<std::array<std::uint8_t, 16>>(sip_hash({0x0706050403020100ULL, 0x0f0e0d0c0b0a0908ULL}, bytes))) {
      text += concat(std::hex, std::setw(2), std::setfill('0'), byte);
    }
    return text;
  };
  EXPECT_EQ(hash_of_first(0), "a3817f04ba25a8e66df67214c7550293");
  EXPECT_EQ(hash_of_first(15), "5493e99933b0a8117e08ec0f97cfc3d9");
  EXPECT_EQ(hash_of_first(63), "5150d1772f50834a503e069a973fbd7c");
}

}  // namespace
}  // namespace tailrace

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(Vision);

struct Tiles {
  int count;
  int tokens;
  int heads;
  int head_dim;

  int width() const { return heads * head_dim; }
};

Table attend_spans(Rig& rig, DType compute_type, const Table& qkv, const Spans& spans, int heads) {
  const DType type = rig.device().activation_type(compute_type);
  Needs needs = small_needs(qkv.rows, compute_type);
  needs.span_head_dim = qkv.width / 3 / heads;
  rig.device().reserve(needs);
  const Tensor input = rig.input(qkv, type);
  const Tensor output = rig.output(qkv.rows, qkv.width / 3, type);
  rig.device().attend_spans(input.rows, spans, heads, output.rows);
  return rig.read(output);
}

Table attend_tiles(Rig& rig, DType compute_type, const Table& qkv, const Tiles& tiles) {
  return attend_spans(rig, compute_type, qkv, {{{0, tiles.tokens, qkv.rows / tiles.tokens}}}, tiles.heads);
}

Table defined_attention(const Table& qkv, const Tiles& tiles) {
  Table attended(qkv.rows, tiles.width());
  test_threads().for_each(qkv.rows, [&](int row, int /*thread*/) {
    const int first = row - row % tiles.tokens;
    for (int column = 0; column < tiles.width(); column += tiles.head_dim) {
      const float* query = &qkv.at(row, column);
      std::vector<double> sums(tiles.head_dim);
      double mass = 0;
      for (int other = first; other < first + tiles.tokens; ++other) {
        const double score =
            std::inner_product(query, query + tiles.head_dim, &qkv.at(other, tiles.width() + column), 0.0);
        const double weight = std::exp(score / std::sqrt(tiles.head_dim));
        for (int i = 0; i < tiles.head_dim; ++i) sums[i] += weight * qkv.at(other, 2 * tiles.width() + column + i);
        mass += weight;
      }
      for (int i = 0; i < tiles.head_dim; ++i) attended.at(row, column + i) = static_cast<float>(sums[i] / mass);
    }
  });
  return attended;
}

/// Values are within 1. Rows take turns to attend evenly, sharply, and with every score far below zero, where a key
/// from beyond the tile would take all the weight.
Table random_heads(const Tiles& tiles) {
  Table qkv = Random(tiles.tokens).table(tiles.count * tiles.tokens, 3 * tiles.width(), 1);
  for (int row = 0; row < qkv.rows; ++row) {
    for (int column = 0; column < tiles.width(); ++column) {
      qkv.at(row, column) *= row % 3 == 1 ? 8 : 1;
      if (column % tiles.head_dim != 0) continue;
      qkv.at(row, column) = row % 3 == 2 ? -16 : 0;
      qkv.at(row, tiles.width() + column) = 8;
    }
  }
  return exact_in_every_type(qkv);
}

TEST_P(Vision, AttendTiles) {
  std::vector<Tiles> cases{{1, 1, 1, 64},   {3, 1, 2, 128},   {5, 17, 3, 64},   {2, 17, 25, 128}, {3, 64, 2, 64},
                           {2, 64, 1, 128}, {2, 128, 3, 64},  {2, 128, 1, 128}, {3, 129, 5, 64},  {2, 129, 3, 128},
                           {2, 577, 1, 64}, {1, 577, 1, 128}, {1, 1025, 1, 64}};
  if (GetParam().cuda) {
    cases.insert(cases.end(), {{3, 1024, 3, 64}, {3, 1025, 3, 64}, {2, 1025, 3, 128}, {1, 1601, 1, 64}});
    // On Hopper a block then takes several tiles, some of which leave a warpgroup without queries.
    cases.insert(cases.end(), {{11, 257, 13, 64}, {9, 145, 17, 80}, {10, 200, 15, 128}});
  } else {
    cases.insert(cases.end(), {{2, 70, 3, 72}, {2, 5, 2, 10}});
  }
  for (const Tiles& tiles : cases) {
    if (kIsEmulated && tiles.tokens > 70) continue;
    const Table qkv = random_heads(tiles);
    const Table wanted =
        GetParam().is_plain() ? defined_attention(qkv, tiles) : attend_tiles(oracle(), DType::f16, qkv, tiles);
    for (const DType compute_type : rig().compute_types()) {
      SCOPED_TRACE(concat(tiles.count, " tiles of ", tiles.tokens, " tokens, ", tiles.heads, " heads of ",
                          tiles.head_dim, ", in ", name_of(compute_type)));
      const Table got = attend_tiles(rig(), compute_type, qkv, tiles);
      // The scaled queries, the weights and the result may each be rounded, and scores carry f32's error.
      const float tolerance = 4 * GetParam().attention_error(rig().device().activation_type(compute_type)) + 1e-5F;
      EXPECT_TRUE(matches(got, wanted, Table(wanted.rows, wanted.width, tolerance)));
      const int last = qkv.rows - tiles.tokens;
      const auto last_alone = [&](Rig& on) {
        return attend_tiles(on, compute_type, qkv.slice(last, tiles.tokens), tiles);
      };
      if (GetParam().cuda) {
        EXPECT_TRUE(equals(attend_tiles(rig(), compute_type, qkv, tiles), got)) << "differs when run again";
      } else {
        Rig other = rig_with_other_threads(GetParam());
        EXPECT_TRUE(equals(last_alone(other), got.slice(last, tiles.tokens))) << "differs in another batch";
      }
    }
  }
}

/// Each run is the length of its spans and their count.
using RunSizes = std::array<std::array<int, 2>, std::tuple_size_v<Spans>>;

void check_runs(Rig& rig, const Target& target, const RunSizes& sizes, int heads, int head_dim) {
  Spans spans;
  Table qkv;
  Table wanted;
  for (std::size_t run = 0; run < spans.size(); ++run) {
    const auto [length, count] = sizes[run];
    spans[run] = {qkv.rows, length, count};
    if (count == 0) continue;
    const Tiles tiles{count, length, heads, head_dim};
    const Table own = random_heads(tiles);
    qkv.append(own);
    wanted.append(defined_attention(own, tiles));
  }
  for (const DType compute_type : rig.compute_types()) {
    SCOPED_TRACE(concat(qkv.rows, " rows, heads of ", head_dim, ", in ", name_of(compute_type)));
    const Table got = attend_spans(rig, compute_type, qkv, spans, heads);
    const float tolerance = 4 * target.attention_error(rig.device().activation_type(compute_type)) + 1e-5F;
    EXPECT_TRUE(matches(got, wanted, Table(wanted.rows, wanted.width, tolerance)));
    EXPECT_TRUE(equals(attend_spans(rig, compute_type, qkv, spans, heads), got)) << "differs when run again";
  }
}

TEST_P(Vision, AttendRunsOfSpans) {
  // On Hopper, spans that are all within 64 rows take the sm80 kernel. The sm90 kernel takes 128 keys at a time, and a
  // tail of up to 16 apart.
  std::vector<RunSizes> cases{{{{64, 2}, {16, 3}, {33, 1}, {1, 2}}}, {{{200, 0}, {48, 2}, {0, 0}, {12, 1}}}};
  if (!kIsEmulated) cases.push_back({{{129, 2}, {144, 1}, {145, 1}, {7, 3}}});
  if (GetParam().cuda) {
    cases.insert(cases.end(), {{{{256, 2}, {263, 1}, {65, 3}, {400, 1}}}, {{{64, 0}, {385, 2}, {192, 2}, {0, 0}}}});
  }
  for (const RunSizes& sizes : cases) {
    for (const int head_dim : {64, 80, 128}) {
      if (!kIsEmulated || head_dim == 80) check_runs(rig(), GetParam(), sizes, head_dim == 80 ? 3 : 2, head_dim);
    }
  }
}

struct Picture {
  int width;
  int height;
  std::vector<std::uint8_t> pixels;

  Picture(int columns, int rows, Random& random)
      : width(columns), height(rows), pixels(std::size_t{3} * columns * rows) {
    for (std::uint8_t& value : pixels) value = static_cast<std::uint8_t>(random.below(256));
  }

  double at(int channel, int y, int x) const {
    return pixels[(std::clamp(y, 0, height - 1) * width + std::clamp(x, 0, width - 1)) * 3 + channel];
  }

  double resized_at(int side, int channel, int y, int x) const {
    const auto cubic = [](double distance) {
      const double t = std::fabs(distance);
      return t <= 1 ? 1.25 * t * t * t - 2.25 * t * t + 1 : -0.75 * t * t * t + 3.75 * t * t - 6 * t + 3;
    };
    const double row = (y + 0.5) * height / side - 0.5;
    const double column = (x + 0.5) * width / side - 0.5;
    double sum = 0;
    for (int tap = 0; tap < 16; ++tap) {
      const int j = static_cast<int>(std::floor(row)) - 1 + tap / 4;
      const int i = static_cast<int>(std::floor(column)) - 1 + tap % 4;
      sum += cubic(row - j) * cubic(column - i) * at(channel, j, i);
    }
    return sum;
  }
};

struct PatchCase {
  int tile_size;
  int patch_size;
  int width;
  bool class_token;
  bool biased;
  DType stored_type;
};

std::vector<double> defined_patch(const PatchEmbedding& embedding, const Picture& picture, const ImageTile& tile,
                                  int patch) {
  const int side = embedding.patch_size;
  std::vector<double> values;
  for (int channel = 0; channel < 3; ++channel) {
    for (int place = 0; place < side * side; ++place) {
      const int y = patch / embedding.grid_side() * side + place / side;
      const int x = patch % embedding.grid_side() * side + place % side;
      const double pixel = tile.resized ? picture.resized_at(embedding.tile_size, channel, y, x)
                                        : picture.at(channel, tile.top + y, tile.left + x);
      values.push_back((pixel / 255 - embedding.mean[channel]) / embedding.deviation[channel]);
    }
  }
  return values;
}

void check_patches(Rig& rig, DType compute_type, const PatchCase& spec) {
  Random random(spec.tile_size);
  const int side = spec.tile_size;
  const int inputs = 3 * spec.patch_size * spec.patch_size;
  const RandomMatrix stored({spec.stored_type}, spec.width, inputs, spec.biased, 1);
  const Table class_token = exact_in_every_type(random.table(1, spec.width, 2));
  PatchEmbedding embedding{
      .tile_size = side,
      .patch_size = spec.patch_size,
      .mean = {0.48F, 0.4F, 0.6F},
      .deviation = {0.22F, 0.3F, 0.5F},
      .projection = rig.load({.slices = {{stored.stored(), 0, spec.width}}, .padded = true}, compute_type),
      .positions = nullptr,
      .class_token = spec.class_token ? rig.load_vector(class_token, spec.stored_type) : nullptr};
  const int tokens = embedding.tokens();
  const Table positions = exact_in_every_type(random.table(tokens, spec.width, 2));
  embedding.positions = rig.load_vector(positions, spec.stored_type);

  const std::array pictures{Picture(2 * side + 5, side + 3, random), Picture(side / 3, 1, random)};
  const std::array uploaded{rig.input(pictures[0].pixels), rig.input(pictures[1].pixels)};
  const auto tile_of = [&](int picture, int left, int top, bool resized) {
    return ImageTile{
        uploaded[picture].as<std::uint8_t>(), pictures[picture].width, pictures[picture].height, left, top, resized};
  };
  const std::vector tiles{tile_of(0, 0, 0, true), tile_of(0, 0, 0, false), tile_of(0, side + 5, 3, false),
                          tile_of(1, 0, 0, true)};
  const int rows = static_cast<int>(tiles.size()) * tokens;

  Table weights(spec.width, inputs);
  for (int i = 0; i < spec.width * inputs; ++i) weights.values[i] = stored.weight(i / inputs, i % inputs);
  Table wanted(rows, spec.width);
  Table tolerances = wanted;
  const float error = rounding_error(rig.device().activation_type(compute_type));
  test_threads().for_each(rows, [&](int row, int /*thread*/) {
    const ImageTile& tile = tiles[row / tokens];
    const int patch = row % tokens - (spec.class_token ? 1 : 0);
    const std::vector<double> values =
        defined_patch(embedding, pictures[tile.height == 1 ? 1 : 0], tile, std::max(patch, 0));
    for (int column = 0; column < spec.width; ++column) {
      const double product =
          std::inner_product(values.begin(), values.end(), &weights.at(column, 0), 0.0) + stored.bias(column);
      wanted.at(row, column) =
          positions.at(row % tokens, column) + (patch < 0 ? class_token.at(0, column) : static_cast<float>(product));
      // A float places the taps only so finely, and these pictures are noise.
      const float placing = tile.resized ? 1e-6F * static_cast<float>(side) : 0;
      tolerances.at(row, column) =
          patch < 0 ? 1e-6F : error * (8 + 2 * static_cast<float>(std::fabs(product))) + placing;
    }
  });

  Needs needs = small_needs(rows, compute_type);
  needs.matrices = {{embedding.projection.get(), rows}};
  rig.device().reserve(needs);
  const Tensor given = rig.input(tiles);
  for (const int count : {rows, tokens}) {
    const Tensor residual = rig.output(count, spec.width, DType::f32);
    rig.device().embed_patches(embedding, given.as<ImageTile>(), residual.rows);
    EXPECT_TRUE(matches(rig.read(residual), wanted, tolerances));
  }
}

TEST_P(Vision, EmbedPatches) {
  std::vector<PatchCase> cases{{14, 14, 64, true, true, DType::f16},    {42, 14, 200, true, false, DType::f32},
                               {60, 14, 64, false, false, DType::bf16}, {154, 14, 64, true, true, DType::bf16},
                               {32, 16, 768, false, true, DType::bf16}, {160, 16, 64, false, true, DType::f16}};
  if (GetParam().cuda) cases.push_back({448, 14, 128, true, true, DType::f16});
  for (const DType compute_type : rig().compute_types()) {
    for (const PatchCase& spec : cases) {
      SCOPED_TRACE(
          concat("tiles of ", spec.tile_size, ", patches of ", spec.patch_size, ", in ", name_of(compute_type)));
      check_patches(rig(), compute_type, spec);
    }
  }
}

}  // namespace
}  // namespace tailrace::ops

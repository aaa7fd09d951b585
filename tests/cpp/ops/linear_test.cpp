#include <cmath>

#include "base/half.h"
#include "base/memory_source.h"
#include "ops/linear_check.h"

namespace tailrace::ops {
namespace {

constexpr Format kF16{DType::f16};
constexpr Format kBf16{DType::bf16};
constexpr Format kF32{DType::f32};
constexpr Format kAwq32{DType::f16, 32};
constexpr Format kGptq64{DType::f16, 64, WeightFormat::gptq, 1};
constexpr Format kGptq128{DType::f16, 128, WeightFormat::gptq, 1};
constexpr int kWhole = 1 << 20;
constexpr Format kInt4{DType::bf16, 128, WeightFormat::packed_int4};
constexpr Format kFp8Blocks{DType::f32, 128, WeightFormat::fp8, 0, 128};
constexpr Format kFp8Rows{DType::bf16, kWhole, WeightFormat::fp8};
constexpr Format kFp8Tensor{DType::f32, kWhole, WeightFormat::fp8, 0, kWhole};

constexpr Format symmetric_int4(int group_size) {
  return {.type = DType::f16, .group_size = group_size, .packing = WeightFormat::packed_int4, .symmetric = true};
}

constexpr Format scattered(Format format, Scatter scatter = Scatter::alike) {
  format.scatter = scatter;
  return format;
}

TAILRACE_OP_SUITE(Linear);

void check_all(const Target& target, Rig& rig, const std::vector<LinearCase>& cases) {
  for (const LinearCase& spec : cases) check_linear(target, rig, spec);
}

void check_options(const Target& target, Rig& rig, Format format) {
  for (const unsigned flags : std::initializer_list<unsigned>{
           kBiased, kNormed, kAccumulated, kWideOutput, kBiased | kNormed, kBiased | kAccumulated,
           kNormed | kWideOutput, kNormed | kAccumulated, kGated, kGated | kNormed, kGated | kBiased | kWideOutput}) {
    check_linear(target, rig, {format, {(flags & kGated) != 0 ? 400 : 200}, 896, flags});
  }
}

void check_slices(const Target& target, Rig& rig, Format format) {
  // Two KV heads, each stored as two query heads, a key and a value.
  const std::vector<SliceSpec> regrouped{{0, 0, 128},  {0, 256, 128}, {0, 128, 64},
                                         {0, 384, 64}, {0, 192, 64},  {0, 448, 64}};
  check_all(target, rig,
            {{format, {192, 64, 64}, 256, kBiased | kNormed},
             {format, {24, 8, 40}, 256, kBiased},
             {format, {512}, 256, kBiased, regrouped},
             {format, {200}, 256, kBiased, {{0, 168, 24}, {0, 8, 72}, {0, 8, 8}}},
             {format, {200, 200}, 256, kGated | kBiased},
             {format, {400}, 256, kGated, {{0, 0, 200}, {0, 200, 200}}},
             {format, {400}, 256, kGated | kBiased, {{0, 304, 88}, {0, 104, 88}}},
             {format, {24, 72, 48}, 256, kGated | kBiased}});
}

TEST_P(Linear, DenseShapes) {
  check_all(GetParam(), rig(),
            {{kF16, {8}, 64},
             {kBf16, {24}, 96},
             {kF32, {200}, 576},
             {kF16, {13}, 72},
             {kBf16, {576}, 576},
             {kF16, {1001}, 896},
             {kBf16, {1001}, 576, kNormed | kWideOutput},
             {kF16, {1001}, 64, kBiased | kAccumulated},
             {kBf16, {101, 101}, 200, kGated | kNormed},
             {kF16, {4096}, 64},
             {kBf16, {200}, 4096, kNormed},
             {kF16, {24}, 13696, kAccumulated}});
  if (!GetParam().cuda) {
    check_all(GetParam(), rig(), {{kF16, {1}, 1}, {kBf16, {19}, 101, kNormed}, {kF32, {7, 7}, 7, kGated}});
  }
}

TEST_P(Linear, AwqShapes) {
  check_all(GetParam(), rig(),
            {{kAwq32, {8}, 32},
             {kAwq64, {8}, 64},
             {kAwq32, {24}, 96},
             {kAwq32, {200}, 576},
             {kAwq64, {576}, 576},
             {kAwq128, {576}, 896},
             {kAwq128, {4096}, 128},
             {{DType::bf16, 128}, {200}, 896},
             {{DType::f32, 64}, {24}, 192},
             {kAwq32, {200}, 4096},
             {kAwq128, {200}, 4096, kNormed},
             {kAwq64, {24}, 13696},
             {kAwq128, {576}, 13696, kAccumulated}});
}

TEST_P(Linear, GptqShapes) {
  check_all(GetParam(), rig(),
            {{{DType::f16, 32, WeightFormat::gptq, 0}, {24}, 96},
             {{DType::bf16, 128, WeightFormat::gptq, 1}, {200}, 896},
             {kGptq64, {8}, 64},
             {kGptq128, {40}, 416},
             {{DType::f16, kWhole, WeightFormat::gptq, 1}, {72}, 576},
             {kGptq64, {512}, 192, kBiased, {{0, 168, 24}, {0, 8, 72}}},
             {kGptq128, {200, 200}, 256, kGated | kBiased}});
}

TEST_P(Linear, PackedInt4Shapes) {
  check_all(GetParam(), rig(),
            {{kInt4, {200}, 896, kNormed},
             {kInt4, {512}, 416, kBiased, {{0, 168, 24}, {0, 8, 72}}},
             {symmetric_int4(32), {8}, 32},
             {symmetric_int4(256), {72, 72}, 512, kGated | kBiased},
             {symmetric_int4(kWhole), {24}, 576, kAccumulated}});
}

TEST_P(Linear, ScatteredGroups) {
  check_all(GetParam(), rig(),
            {{scattered(kGptq128), {72}, 896, kAccumulated},
             {scattered(kGptq64), {40, 8, 24}, 416, kBiased | kNormed},
             {scattered(kGptq64, Scatter::apart), {40, 8, 24}, 192, kBiased | kNormed},
             {scattered(kGptq128), {8}, 4352, kPlanted},
             {scattered(kInt4), {144}, 256, kGated | kNormed, {{0, 72, 72}, {0, 0, 72}}},
             {scattered(symmetric_int4(32), Scatter::apart), {72, 72}, 96, kGated}});
}

TEST_P(Linear, Fp8Shapes) {
  check_all(GetParam(), rig(),
            {{kFp8Blocks, {8}, 32},
             {kFp8Blocks, {264}, 416, kNormed | kWideOutput},
             {kFp8Blocks, {400}, 256, kGated | kBiased, {{0, 304, 88}, {0, 104, 88}}},
             {kFp8Blocks, {24}, 13696, kAccumulated},
             {kFp8Rows, {136}, 576, kAddend},
             {kFp8Rows, {24}, 4096, kPlanted | kNormed},
             {kFp8Tensor, {72, 8, 40}, 384, kBiased | kNormed},
             {{DType::f32, 64, WeightFormat::fp8}, {40, 40}, 192, kGated}});
}

TEST_P(Linear, Int8Shapes) {
  check_all(GetParam(), rig(),
            {{kInt8Rows, {8}, 32},
             {kInt8Rows, {72, 8, 40}, 704, kBiased | kNormed},
             {{DType::bf16, kWhole, WeightFormat::int8, 0, kWhole}, {24}, 2880, kPlanted | kAccumulated},
             {{DType::f16, 64, WeightFormat::int8}, {40, 40}, 192, kGated}});
}

// Each stored matrix of NVFP4 has a global scale of its own.
TEST_P(Linear, Fp4Shapes) {
  for (const Format format : {kMxfp4, kNvfp4}) {
    check_all(GetParam(), rig(),
              {{format, {8}, 32},
               {format, {72, 8, 40}, 704, kBiased | kNormed},
               {format, {40, 40}, 2880, kGated | kBiased},
               {format, {400}, 256, kGated | kWideOutput, {{0, 304, 88}, {0, 104, 88}}},
               {format, {24}, 4352, kPlanted | kAccumulated},
               {format, {40}, 1056, kWholeSteps}});
  }
}

// Most of these scales are far outside what fp16 holds.
TEST_P(Linear, Mxfp4IsExactAtAnyExponent) {
  constexpr int kOutputs = 24;
  constexpr int kRows = 40;
  const auto exponent_of = [](int output) { return 6 * output - 70; };
  const RandomMatrix random(kMxfp4, kOutputs, 32, false, 1);
  const auto stored = std::make_shared<StoredMatrix>(*random.stored());
  std::vector<std::byte> scales(kOutputs);
  for (int output = 0; output < kOutputs; ++output) scales[output] = static_cast<std::byte>(127 + exponent_of(output));
  stored->scales = {"scales", std::make_shared<MemorySource>(scales), 0, DType::other, {kOutputs, 1}};
  Table picks(kRows, 32);
  Table wanted(kRows, kOutputs);
  for (int row = 0; row < kRows; ++row) {
    picks.at(row, row % 32) = 1;
    for (int output = 0; output < kOutputs; ++output) {
      wanted.at(row, output) =
          std::ldexp(random.weight(output, row % 32) / random.scale(output, 0), exponent_of(output));
    }
  }
  for (const DType type : rig().compute_types()) {
    const auto matrix = rig().load({{{stored, 0, kOutputs}}}, type);
    Needs needs = small_needs(kRows, type);
    needs.matrices = {{matrix.get(), kRows}};
    rig().device().reserve(needs);
    for (const int rows : {1, kRows}) {
      const Tensor input = rig().input(picks, rig().device().activation_type(type), rows);
      const Tensor output = rig().output(rows, kOutputs, DType::f32);
      rig().device().linear(input.rows, *matrix, output.rows, {});
      EXPECT_TRUE(matches(rig().read(output), wanted, Table(kRows, kOutputs))) << rows << " rows in " << name_of(type);
    }
  }
}

// Each row picks one weight. Outputs of all sizes lie side by side, and the second group's scales are far smaller.
TEST_P(Linear, Int4KeepsItsPrecisionAtAnyScale) {
  constexpr int kOutputs = 96;
  constexpr int kInputs = 256;
  const RandomMatrix random(kAwq128, kOutputs, kInputs, false, 1);
  const auto scale_of = [&](int output, int group) {
    const float size = std::ldexp(random.scale(output, group) / random.scale(0, 0), output / 3 - 21 - 6 * group);
    return rounded(output % 7 == 0 ? -size : output % 11 == 0 ? 0 : size, DType::f16);
  };
  std::vector<std::uint16_t> scales(std::size_t{2} * kOutputs);
  for (int index = 0; index < 2 * kOutputs; ++index)
    scales[index] = float_to_f16(scale_of(index % kOutputs, index / kOutputs));
  const auto bytes = std::as_bytes(std::span(scales));
  const auto stored = std::make_shared<StoredMatrix>(*random.stored());
  stored->scales = {
      "scales", std::make_shared<MemorySource>(std::vector(bytes.begin(), bytes.end())), 0, DType::f16, {2, kOutputs}};
  Table picks(kInputs, kInputs);
  Table wanted(kInputs, kOutputs);
  Table tolerances = wanted;
  for (int input = 0; input < kInputs; ++input) {
    picks.at(input, input) = 1;
    for (int output = 0; output < kOutputs; ++output) {
      const float scale = scale_of(output, input / 128);
      const float steps = std::round(random.weight(output, input) / random.scale(output, input / 128));
      wanted.at(input, output) = steps * scale;
      // The weight is rounded, and so may be its zero point's, of at most 15 steps. Either may be a subnormal.
      const float subnormal_step = std::max(0x1p-24F, std::ldexp(1.0F, output / 3 - 21 - 12));
      tolerances.at(input, output) =
          rounding_error(DType::f16) * (std::fabs(steps) + 16) * std::fabs(scale) + subnormal_step;
    }
  }
  const auto matrix = rig().load({{{stored, 0, kOutputs}}}, DType::f16);
  Needs needs = small_needs(kInputs, DType::f16);
  needs.matrices = {{matrix.get(), kInputs}};
  rig().device().reserve(needs);
  for (const int rows : {1, 16, 24, 64, kInputs}) {
    const Tensor input = rig().input(picks, rig().device().activation_type(DType::f16), rows);
    const Tensor output = rig().output(rows, kOutputs, DType::f32);
    rig().device().linear(input.rows, *matrix, output.rows, {});
    EXPECT_TRUE(matches(rig().read(output), wanted, tolerances)) << rows << " rows";
  }
}

TEST_P(Linear, RunsOfInputs) {
  for (const Format format : {kInt4, symmetric_int4(kWhole), scattered(kGptq128), scattered(kInt4), kFp8Blocks,
                              kFp8Rows, kInt8Rows, kMxfp4, kNvfp4}) {
    for (const auto& [first, count] : {std::pair{96, 160}, {384, 512}, {864, 32}}) {
      check_linear(GetParam(), rig(),
                   {format, {144}, count, kAccumulated, {{0, 112, 24}}, Activation::none, first, 896});
    }
  }
}

TEST_P(Linear, NibblesAreExactOnWholeSteps) {
  check_all(GetParam(), rig(),
            {{kAwq32, {40}, 1056, kWholeSteps | kBiased},
             {kGptq64, {72}, 192, kWholeSteps | kAccumulated},
             {kAwq128, {136, 136}, 256, kWholeSteps | kGated},
             {kGptq128, {8}, 4224, kWholeSteps}});
}

TEST_P(Linear, DenseOptions) { check_options(GetParam(), rig(), kBf16); }
TEST_P(Linear, AwqOptions) { check_options(GetParam(), rig(), kAwq128); }
TEST_P(Linear, DenseSlices) { check_slices(GetParam(), rig(), kF16); }
TEST_P(Linear, AwqSlices) { check_slices(GetParam(), rig(), kAwq64); }

TEST_P(Linear, TowerOptions) {
  constexpr unsigned kLayerNormed = kNormed | kCentred | kBiased;
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::quick_gelu}) {
    check_all(GetParam(), rig(),
              {{kBf16, {200}, 128, kLayerNormed, {}, activation},
               {kF16, {136}, 64, kWideOutput, {}, activation},
               {kF16, {24}, 256, kPlanted | kBiased, {}, activation}});
  }
  check_all(GetParam(), rig(),
            {{kF16, {64, 64, 64}, 768, kLayerNormed},
             {kBf16, {24}, 3200, kLayerNormed | kWideOutput},
             {kF16, {24}, 12800, kLayerNormed, {}, Activation::gelu},
             {kBf16, {200}, 256, kAccumulated | kScaled | kBiased},
             {kF16, {256}, 264, kScaled},
             {kF16, {24}, 4096, kAccumulated | kScaled}});
}

TEST_P(Linear, OtherGatings) {
  for (const unsigned gating : {kGated | kGeluGated, kGated | kClamped}) {
    check_all(GetParam(), rig(),
              {{kBf16, {21, 21}, 200, gating | kAddend},
               {kF16, {40, 40}, 128, gating | kPlanted | kWideOutput},
               {kAwq128, {48}, 1024, gating | kBiased}});
  }
}

TEST_P(Linear, Addends) {
  for (const Format format : {kBf16, kAwq128}) {
    check_all(GetParam(), rig(),
              {{format, {200}, 256, kAddend},
               {format, {24}, 4096, kAddend | kWideOutput},
               {format, {128, 32, 40}, 256, kAddend | kBiased | kNormed},
               {format, {200, 200}, 256, kAddend | kGated | kNormed},
               {format, {48}, 4096, kAddend | kGated | kBiased}});
  }
}

TEST_P(Linear, AdapterShapes) {
  check_all(GetParam(), rig(),
            {{kF16, {8}, 4096, kNormed},
             {kBf16, {8}, 14336},
             {kF16, {1024}, 8},
             {kBf16, {200}, 8, kAccumulated},
             {kF16, {200}, 256, kAccumulated},
             {kBf16, {96}, 256, 0, {{0, 0, 32}, {0, 48, 32}, {0, 32, 16}, {0, 80, 16}}}});
}

TEST_P(Linear, PlantedChannels) {
  for (const Format format : {kF16, kAwq128}) {
    check_all(GetParam(), rig(),
              {{format, {200}, 896, kPlanted},
               {format, {200}, 4096, kPlanted | kAccumulated},
               {format, {200}, 4096, kPlanted | kNormed},
               {format, {200, 200}, 896, kPlanted | kGated}});
  }
}

// Tens of megabytes each, which a loader must take in several pieces.
TEST_P(Linear, LargeMatrices) {
  if (GetParam().is_plain()) GTEST_SKIP() << "The definition takes too long to compute at these sizes.";
  check_all(GetParam(), rig(),
            {{kF16, {4096}, 4096, kNormed | kWideOutput},
             {kF32, {6000}, 1024, kGated | kBiased, {{0, 3000, 3000}, {0, 0, 3000}}},
             {kAwq128, {4096}, 4096, kAccumulated},
             {kGptq128, {4096}, 4096, kAccumulated},
             {scattered(kGptq128), {2560}, 4096, kNormed},
             {kInt4, {2560}, 4096},
             {kFp8Blocks, {2560}, 4096, kGated | kNormed},
             {kAwq128, {4096}, 13696, kAccumulated},
             {kAwq128, {13696}, 4096, kGated | kNormed}});
}

// With a tile of outputs for each multiprocessor of an H100, the fewest tiles of rows are the fastest.
TEST_P(Linear, EveryHeightOfTile) {
  if (!GetParam().cuda) GTEST_SKIP() << "Only a GPU's tiles have so many heights.";
  const auto check_heights = [&](LinearCase spec, int least, int tiles) {
    for (int height = least; height <= 160; height += 16) spec.row_counts.push_back(tiles * height - 3);
    check_linear(GetParam(), rig(), spec);
  };
  check_heights({kAwq128, {132 * 256}, 384, kGated}, 16, 1);
  check_heights({kAwq64, {132 * 256}, 576, kAccumulated}, 16, 1);
  check_heights({kBf16, {66 * 128}, 200, kAccumulated | kScaled | kBiased}, 64, 2);
  check_heights({kF16, {66 * 256 - 48}, 4104, kGated | kBiased}, 64, 2);
}

// On an H100 these have a few tiles more than whole waves, or far fewer than one wave, so stream-K is the fastest.
TEST_P(Linear, TilesThatBlocksShare) {
  if (!GetParam().cuda) GTEST_SKIP() << "Only a GPU's blocks share tiles.";
  const auto check_rows = [&](LinearCase spec, std::vector<int> row_counts) {
    spec.row_counts = std::move(row_counts);
    check_linear(GetParam(), rig(), spec);
  };
  check_rows({kAwq128, {140 * 256}, 1024, kGated | kBiased}, {61, 157});
  check_rows({kAwq64, {270 * 256 - 40}, 576, kAccumulated}, {125});
  check_rows({kAwq128, {6144}, 4096, kNormed}, {96, 128, 192});
  check_rows({kFp8Blocks, {140 * 256}, 1024}, {93});
  check_rows({kAwq128, {6144}, 4096, kAccumulated}, {64, 256, 400});
}

TEST_P(Linear, NoRowsDoNothing) {
  const DType type = rig().device().activation_type(DType::f16);
  const RandomMatrix stored(kF16, 8, 64, false, 1);
  const auto matrix = rig().load({{{stored.stored(), 0, 8}}}, DType::f16);
  Needs needs = small_needs(1, DType::f16);
  needs.matrices = {{matrix.get(), 1}};
  rig().device().reserve(needs);
  const Table before(1, 8, 3);
  const Tensor input = rig().input(Table(1, 64, 1), type);
  const Tensor output = rig().output(before, type);
  rig().device().linear(input.rows.slice(0, 0), *matrix, output.rows.slice(0, 0), {});
  EXPECT_TRUE(equals(rig().read(output), before));
}

}  // namespace
}  // namespace tailrace::ops

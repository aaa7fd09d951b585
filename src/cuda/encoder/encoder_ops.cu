#include "cuda/block.cuh"
#include "cuda/encoder/encoder_ops.h"
#include "cuda/encoder/text_attention.h"
#include "cuda/rows/quads.cuh"
#include "cuda/sizes/packed.h"
#include "device/common/pooling.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kHeldQuads = kMostEncoderWidth / 4 / kThreads;
/// They share each read of a head's weights.
constexpr int kProjectedRows = 8;

int threads_for_row(int width) { return round_up(ceil_div(width / 4, kHeldQuads), kWarpLanes); }

struct PlaceArguments {
  const float4* positions;
  const float4* types;
  const BatchRow* rows;
  const PackedText* texts;
  Rows residual;
};

/// A block takes one row.
__global__ void __launch_bounds__(kThreads) add_places_kernel(const PlaceArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int quads = arguments.residual.width / 4;
  const BatchRow& row = arguments.rows[blockIdx.x];
  const PackedText& text = arguments.texts[row.sequence];
  const float4* position = arguments.positions + static_cast<size_t>(row.position) * quads;
  const float4* type =
      arguments.types + (static_cast<int>(blockIdx.x) - text.first_row < text.second_start ? 0 : quads);
  const RowQuads<float> sums(arguments.residual, blockIdx.x);
  for (int quad = threadIdx.x; quad < quads; quad += blockDim.x) {
    sums.store(quad, sums.load(quad) + type[quad] + position[quad]);
  }
}

struct PostNormArguments {
  Rows term;
  Rows residual;
  Rows rounded;
  const float4* weight;
  const float4* bias;
  float epsilon;
};

/// A block takes one row, which stays in registers.
template <typename T>
__global__ void __launch_bounds__(kThreads) post_norm_kernel(const PostNormArguments arguments) {
  const int quads = arguments.residual.width / 4;
  const RowQuads<float> residual(arguments.residual, blockIdx.x);
  const RowQuads<T> term(arguments.term, blockIdx.x);
  const RowQuads<T> rounded(arguments.rounded, blockIdx.x);
  float4 values[kHeldQuads];
  const auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int held = 0; held < kHeldQuads; ++held) {
      if (const int quad = held * blockDim.x + threadIdx.x; quad < quads) visit(quad, values[held]);
    }
  };
  let_next_kernel_start();
  wait_for_inputs();
  // With no branch, all the loads overlap.
  const auto own_quad = [&](int held) { return min(static_cast<int>(held * blockDim.x + threadIdx.x), quads - 1); };
  float4 terms[kHeldQuads] = {};
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) values[held] = residual.load(own_quad(held));
  if (arguments.term.count > 0) {
#pragma unroll
    for (int held = 0; held < kHeldQuads; ++held) terms[held] = term.load(own_quad(held));
  }
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) values[held] = values[held] + terms[held];

  float sum = 0;
  for_each_quad([&](int, float4 value) { sum += value.x + value.y + value.z + value.w; });
  const float mean = block_sum(sum) / arguments.residual.width;
  float squares = 0;
  for_each_quad([&](int, float4& value) {
    value = value + float4{-mean, -mean, -mean, -mean};
    squares += sum_of_squares(value);
  });
  const float scale = rsqrtf(block_sum(squares) / arguments.residual.width + arguments.epsilon);
  for_each_quad([&](int quad, float4 value) {
    const float4 normed = value * scale * __ldg(arguments.weight + quad) + __ldg(arguments.bias + quad);
    residual.store(quad, normed);
    rounded.store(quad, normed);
  });
}

struct PoolArguments {
  Rows rows;
  const PackedText* texts;
  Pooling pooling;
  Rows pooled;
  int first_column;
};

/// A block takes a quad a lane of one text, and its warps take the tokens in turn.
__global__ void __launch_bounds__(kThreads) pool_kernel(const PoolArguments arguments) {
  __shared__ float4 of_warps[kWarps][kWarpLanes];
  let_next_kernel_start();
  wait_for_inputs();
  const PackedText text = arguments.texts[blockIdx.x];
  const PooledTokens tokens(text, arguments.pooling);
  const auto join = [&](float4 some, float4 others) {
    return float4{tokens.join(some.x, others.x), tokens.join(some.y, others.y), tokens.join(some.z, others.z),
                  tokens.join(some.w, others.w)};
  };
  const int warp = warp_index();
  const int quad = blockIdx.y * kWarpLanes + lane_index();
  const bool exists = 4 * quad < arguments.rows.width;
  float4 result{tokens.nothing(), tokens.nothing(), tokens.nothing(), tokens.nothing()};
#pragma unroll 4
  for (int token = tokens.first + warp; token < tokens.end; token += kWarps) {
    const float4 values = RowQuads<float>(arguments.rows, text.first_row + token).load(exists ? quad : 0);
    result = join(result, values * tokens.weight(token));
  }
  of_warps[warp][lane_index()] = result;
  __syncthreads();
  if (warp != 0 || !exists) return;
  for (int other = 1; other < kWarps; ++other) result = join(result, of_warps[other][lane_index()]);
  RowQuads<float>(arguments.pooled, blockIdx.x, arguments.first_column).store(quad, result * (1 / tokens.divisor()));
}

struct ProjectArguments {
  Rows input;
  const float* weight;
  const float* bias;
  HeadActivation activation;
  bool adds_input;
  Rows output;
};

/// A warp takes one output of kProjectedRows rows.
__global__ void __launch_bounds__(kThreads) project_kernel(const ProjectArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const Rows& input = arguments.input;
  const int column = blockIdx.x * kWarps + warp_index();
  if (column >= arguments.output.width) return;
  const int first_row = blockIdx.y * kProjectedRows;
  const auto input_at = [&](int row, int index) {
    return static_cast<const float*>(input.data)[static_cast<size_t>(min(row, input.count - 1)) * input.width + index];
  };
  float sums[kProjectedRows] = {};
  for (int index = lane_index(); index < input.width; index += kWarpLanes) {
    const float weight = arguments.weight[static_cast<size_t>(column) * input.width + index];
#pragma unroll
    for (int row = 0; row < kProjectedRows; ++row)
      sums[row] = fmaf(weight, input_at(first_row + row, index), sums[row]);
  }
  float own = 0;
#pragma unroll
  for (int row = 0; row < kProjectedRows; ++row) {
    const float total = warp_sum(sums[row]);
    if (row == lane_index()) own = total;
  }
  const int row = first_row + lane_index();
  if (lane_index() >= kProjectedRows || row >= input.count) return;
  own = apply_head_activation(arguments.activation, own + (arguments.bias == nullptr ? 0 : arguments.bias[column]));
  static_cast<float*>(arguments.output.data)[static_cast<size_t>(row) * arguments.output.width + column] =
      own + (arguments.adds_input ? input_at(row, column) : 0);
}

}  // namespace

void GpuEncoderOps::add_places(const Vector& positions, const Vector& types, const BatchRow* rows,
                               const PackedTexts& texts, const Rows& residual) {
  if (residual.count == 0) return;
  queue_.select();
  queue_.launcher().launch(add_places_kernel, {dim3(residual.count), threads_for_row(residual.width)},
                           {quads_of(&positions), quads_of(&types), rows, texts.texts, residual});
}

void GpuEncoderOps::add_and_normalize(const Rows& term, const Norm& norm, const Rows& residual, const Rows& rounded) {
  if (residual.count == 0) return;
  queue_.select();
  with_type(rounded.type, [&]<typename T>(T) {
    queue_.launcher().launch(
        post_norm_kernel<T>, {dim3(residual.count), threads_for_row(residual.width)},
        {term, residual, rounded, quads_of(norm.weight.get()), quads_of(norm.bias.get()), norm.epsilon});
  });
}

// Hopper's kernel runs one block a multiprocessor, so its start-up cost is too high for short texts. A text's own
// length chooses the kernel, so its bits do not depend on its neighbours.
void GpuEncoderOps::attend(const Rows& qkv, const PackedTexts& texts, int heads, const Rows& output) {
  queue_.select();
  TextAttentionCall call{qkv, output, heads, texts.tiles, texts.long_tiles};
  const bool has_wgmma = queue_.limits().hopper && call.head_dim() == 64;
  if (has_wgmma && texts.long_tiles > 0) attend_texts_sm90(queue_.launcher(), tensor_maps_, call);
  const int done = has_wgmma ? texts.long_tiles : 0;
  call.tiles += done;
  call.tile_count = texts.tile_count - done;
  if (call.tile_count > 0) attend_texts_sm80(queue_.launcher(), call);
}

void GpuEncoderOps::pool(const Rows& rows, const PackedTexts& texts, Pooling pooling, const Rows& pooled,
                         int first_column) {
  if (texts.count == 0) return;
  queue_.select();
  queue_.launcher().launch(pool_kernel, {dim3(texts.count, ceil_div(rows.width / 4, kWarpLanes)), kThreads},
                           {rows, texts.texts, pooling, pooled, first_column});
}

void GpuEncoderOps::project(const Rows& input, const HeadLayer& layer, const Rows& output) {
  if (input.count == 0) return;
  queue_.select();
  queue_.launcher().launch(
      project_kernel, {dim3(ceil_div(output.width, kWarps), ceil_div(input.count, kProjectedRows)), kThreads},
      {input, values_of(layer.weight.get()), values_of(layer.bias.get()), layer.activation, layer.adds_input, output});
}

}  // namespace tailrace::cuda

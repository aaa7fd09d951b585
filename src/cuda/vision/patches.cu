#include "cuda/primitives.cuh"
#include "cuda/sizes/packed.h"
#include "cuda/vision/patches.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChannels = 3;

struct CutArguments {
  const ImageTile* tiles;
  Rows patches;
  int tile_size;
  int patch_size;
  int tokens;
  float mean[kChannels];
  float deviation[kChannels];
};

/// The four inputs, from `first` on, that PyTorch's bicubic resize mixes for one output.
struct Taps {
  int first;
  float weights[4];

  __device__ Taps(int output, int outputs, int inputs) {
    constexpr float kA = -0.75F;
    const float place = static_cast<float>(inputs) / outputs * (output + 0.5F) - 0.5F;
    const float fraction = place - floorf(place);
    const auto near = [](float x) { return ((kA + 2) * x - (kA + 3)) * x * x + 1; };
    const auto far = [](float x) { return ((kA * x - 5 * kA) * x + 8 * kA) * x - 4 * kA; };
    first = static_cast<int>(floorf(place)) - 1;
    weights[0] = far(fraction + 1);
    weights[1] = near(fraction);
    weights[2] = near(1 - fraction);
    weights[3] = far(2 - fraction);
  }
};

__device__ float tile_pixel(const ImageTile& tile, int tile_size, int x, int y, int channel) {
  const auto pixel = [&](int column, int row) -> float {
    const size_t clamped_row = min(max(row, 0), tile.height - 1);
    return tile.pixels[(clamped_row * tile.width + min(max(column, 0), tile.width - 1)) * kChannels + channel];
  };
  if (!tile.resized) return pixel(tile.left + x, tile.top + y);
  const Taps across(x, tile_size, tile.width);
  const Taps down(y, tile_size, tile.height);
  float value = 0;
#pragma unroll
  for (int tap = 0; tap < 16; ++tap) {
    value += down.weights[tap / 4] * across.weights[tap % 4] * pixel(across.first + tap % 4, down.first + tap / 4);
  }
  return value;
}

/// A block takes one token.
template <typename T>
__global__ void __launch_bounds__(kThreads) cut_kernel(const __grid_constant__ CutArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int size = arguments.patch_size;
  const int side = arguments.tile_size / size;
  const int patch = static_cast<int>(blockIdx.x % arguments.tokens) - (arguments.tokens - side * side);
  const ImageTile tile = arguments.tiles[blockIdx.x / arguments.tokens];
  T* row = static_cast<T*>(arguments.patches.data) + static_cast<size_t>(blockIdx.x) * arguments.patches.width;
  for (int input = threadIdx.x; input < arguments.patches.width; input += kThreads) {
    const int channel = input / (size * size);
    float value = 0;
    if (patch >= 0 && channel < kChannels) {
      const float pixel = tile_pixel(tile, arguments.tile_size, patch % side * size + input % size,
                                     patch / side * size + input / size % size, channel);
      value = (pixel / 255 - arguments.mean[channel]) / arguments.deviation[channel];
    }
    row[input] = static_cast<T>(value);
  }
}

struct PositionArguments {
  float4* residual;
  const float4* positions;
  const float4* class_token;
  int tokens;
  int quads;
};

__global__ void __launch_bounds__(kThreads) positions_kernel(const PositionArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int token = blockIdx.x % arguments.tokens;
  float4* row = arguments.residual + static_cast<size_t>(blockIdx.x) * arguments.quads;
  const float4* base = token == 0 && arguments.class_token != nullptr ? arguments.class_token : row;
  for (int quad = threadIdx.x; quad < arguments.quads; quad += kThreads) {
    row[quad] = base[quad] + arguments.positions[token * arguments.quads + quad];
  }
}

}  // namespace

void cut_patches(Launcher& launcher, const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& patches) {
  CutArguments arguments{tiles, patches, embedding.tile_size, embedding.patch_size, embedding.tokens()};
  for (int channel = 0; channel < kChannels; ++channel) {
    arguments.mean[channel] = embedding.mean[channel];
    arguments.deviation[channel] = embedding.deviation[channel];
  }
  with_type(patches.type, [&]<typename T>(T) {
    launcher.launch(cut_kernel<T>, {dim3(patches.count), kThreads}, arguments);
  });
}

void add_positions(Launcher& launcher, const PatchEmbedding& embedding, const Rows& residual) {
  launcher.launch(positions_kernel, {dim3(residual.count), kThreads},
                  {static_cast<float4*>(residual.data), quads_of(embedding.positions.get()),
                   quads_of(embedding.class_token.get()), embedding.tokens(), residual.width / 4});
}

}  // namespace tailrace::cuda

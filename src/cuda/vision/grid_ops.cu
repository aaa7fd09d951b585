// A block takes one row.
#include <algorithm>

#include "cuda/primitives.cuh"
#include "cuda/rows/quads.cuh"
#include "cuda/sizes/packed.h"
#include "cuda/vision/grid_ops.h"

namespace tailrace::cuda {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kChannels = 3;
constexpr int kMostPairs = 64;

struct CutArguments {
  const uint8_t* pixels;
  PatchGrid grid;
  int first_row;
  Rows patches;
  int side;
  int frames;
  bool moving;
  float mean[kChannels];
  float deviation[kChannels];
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) cut_kernel(const __grid_constant__ CutArguments arguments) {
  let_next_kernel_start();
  const PatchGrid& grid = arguments.grid;
  const int side = arguments.side;
  const GridPlace place = grid.patch_place(arguments.first_row + blockIdx.x);
  const size_t line_bytes = static_cast<size_t>(grid.columns) * grid.merge * side * kChannels;
  const size_t frame_bytes = arguments.moving ? line_bytes * side * grid.merge * grid.rows : 0;
  const uint8_t* corner = arguments.pixels + side * (place.y * line_bytes + place.x * kChannels);
  T* row = static_cast<T*>(arguments.patches.data) + static_cast<size_t>(blockIdx.x) * arguments.patches.width;
  wait_for_inputs();
  for (int input = threadIdx.x; input < arguments.patches.width; input += kMaxThreads) {
    const int channel = input / (side * side * arguments.frames);
    float value = 0;
    if (channel < kChannels) {
      const uint8_t* frame = corner + input / (side * side) % arguments.frames * frame_bytes;
      const float pixel = frame[input / side % side * line_bytes + input % side * kChannels + channel];
      value = (pixel / 255 - arguments.mean[channel]) / arguments.deviation[channel];
    }
    row[input] = static_cast<T>(value);
  }
}

struct RopeArguments {
  Rows qkv;
  GridRope rope;
  int pairs;
};

/// A thread rotates the eight pairs of two vectors.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads) rope_kernel(const __grid_constant__ RopeArguments arguments) {
  __shared__ float2 angles[kMostPairs];
  let_next_kernel_start();
  const int quarter = arguments.pairs / 2;
  if (const int pair = threadIdx.x; pair < arguments.pairs) {
    const GridPlace place = arguments.rope.grid.patch_place(blockIdx.x);
    const float frequency = powf(arguments.rope.base, -static_cast<float>(pair % quarter) / quarter);
    // In units of pi, whose range reduction is exact and needs no stack.
    constexpr float kOverPi = 0.3183098861837907F;
    sincospif(arguments.rope.turns(place, pair >= quarter) * frequency * kOverPi, &angles[pair].y, &angles[pair].x);
    angles[pair].x *= arguments.rope.amplitude;
    angles[pair].y *= arguments.rope.amplitude;
  }
  __syncthreads();
  wait_for_inputs();

  const int half_vectors = arguments.pairs / kVectorValues;
  auto* row = reinterpret_cast<uint4*>(static_cast<T*>(arguments.qkv.data) +
                                       static_cast<size_t>(blockIdx.x) * arguments.qkv.width);
  for (int task = threadIdx.x; task < 2 * arguments.rope.heads * half_vectors; task += blockDim.x) {
    const int vector = task % half_vectors;
    uint4* lower = row + 2 * (task - vector) + vector;
    uint4 firsts = lower[0];
    uint4 seconds = lower[half_vectors];
    const auto rotate_pair = [&](int word, uint32_t& first, uint32_t& second) {
      const float2 even = angles[vector * kVectorValues + 2 * word];
      const float2 odd = angles[vector * kVectorValues + 2 * word + 1];
      const float2 x = unpack_pair<T>(first);
      const float2 y = unpack_pair<T>(second);
      first = pack_pair<T>(x.x * even.x - y.x * even.y, x.y * odd.x - y.y * odd.y);
      second = pack_pair<T>(y.x * even.x + x.x * even.y, y.y * odd.x + x.y * odd.y);
    };
    rotate_pair(0, firsts.x, seconds.x);
    rotate_pair(1, firsts.y, seconds.y);
    rotate_pair(2, firsts.z, seconds.z);
    rotate_pair(3, firsts.w, seconds.w);
    lower[0] = firsts;
    lower[half_vectors] = seconds;
  }
}

struct TableArguments {
  const float* table;
  int side;
  PatchGrid grid;
  int first_row;
  Rows rows;
};

__global__ void __launch_bounds__(kMaxThreads) add_positions_kernel(const __grid_constant__ TableArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const PatchGrid& grid = arguments.grid;
  const GridPlace place = grid.patch_place(arguments.first_row + blockIdx.x);
  const TableBlend across(place.x, grid.columns * grid.merge, arguments.side);
  const TableBlend down(place.y, grid.rows * grid.merge, arguments.side);
  const size_t width = arguments.rows.width;
  const float* upper = arguments.table + down.low * arguments.side * width;
  const float* lower = arguments.table + down.high * arguments.side * width;
  float* sums = static_cast<float*>(arguments.rows.data) + blockIdx.x * width;
  for (size_t column = threadIdx.x; column < width; column += kMaxThreads) {
    const size_t left = across.low * width + column;
    const size_t right = across.high * width + column;
    sums[column] += down.mix(across.mix(upper[left], upper[right]), across.mix(lower[left], lower[right]));
  }
}

/// `side` counts each list's entries.
__global__ void __launch_bounds__(kMaxThreads) add_axes_kernel(const __grid_constant__ TableArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const GridPlace place = arguments.grid.patch_place(arguments.first_row + blockIdx.x);
  const size_t width = arguments.rows.width;
  const float* across = arguments.table + place.x * width;
  const float* down = arguments.table + (arguments.side + place.y) * width;
  float* sums = static_cast<float*>(arguments.rows.data) + blockIdx.x * width;
  for (size_t column = threadIdx.x; column < width; column += kMaxThreads)
    sums[column] += across[column] + down[column];
}

struct FeatureArguments {
  const BatchRow* rows;
  int first_row;
  Rows features;
  Rows residual;
};

__global__ void __launch_bounds__(kMaxThreads) add_features_kernel(const __grid_constant__ FeatureArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int feature = arguments.rows[blockIdx.x].embedding_row - arguments.first_row;
  if (feature < 0) return;
  const size_t width = arguments.residual.width;
  const float* values = static_cast<const float*>(arguments.features.data) + feature * width;
  float* sums = static_cast<float*>(arguments.residual.data) + blockIdx.x * width;
  for (size_t column = threadIdx.x; column < width; column += kMaxThreads) sums[column] += values[column];
}

}  // namespace

void GpuGridOps::cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format,
                             int first_row, const Rows& patches) {
  if (patches.count == 0) return;
  queue_.select();
  CutArguments arguments{pixels, grid, first_row, patches, format.patch_size, format.frames, format.moving};
  std::copy_n(format.mean.begin(), kChannels, arguments.mean);
  std::copy_n(format.deviation.begin(), kChannels, arguments.deviation);
  with_any_type(patches.type, [&]<typename T>(T) {
    queue_.launcher().launch(cut_kernel<T>, {dim3(patches.count), kMaxThreads}, arguments);
  });
}

void GpuGridOps::apply_rope(const Rows& qkv, const GridRope& rope) {
  if (qkv.count == 0) return;
  queue_.select();
  const int pairs = qkv.width / (3 * rope.heads) / 2;
  const int tasks = 2 * rope.heads * pairs / kVectorValues;
  const int threads = std::clamp(round_up(tasks, kWarpLanes), kMostPairs, kMaxThreads);
  with_type(qkv.type, [&]<typename T>(T) {
    queue_.launcher().launch(rope_kernel<T>, {dim3(qkv.count), threads}, {qkv, rope, pairs});
  });
}

void GpuGridOps::add_positions(const Vector& table, int side, const PatchGrid& grid, int first_row, const Rows& rows) {
  if (rows.count == 0) return;
  queue_.select();
  queue_.launcher().launch(add_positions_kernel, {dim3(rows.count), kMaxThreads},
                           {static_cast<const GpuVector&>(table).values, side, grid, first_row, rows});
}

void GpuGridOps::add_axis_positions(const Vector& table, int entries, const PatchGrid& grid, int first_row,
                                    const Rows& rows) {
  if (rows.count == 0) return;
  queue_.select();
  queue_.launcher().launch(add_axes_kernel, {dim3(rows.count), kMaxThreads},
                           {static_cast<const GpuVector&>(table).values, entries, grid, first_row, rows});
}

void GpuGridOps::add_features(const BatchRow* rows, int first_row, const Rows& features, const Rows& residual) {
  if (residual.count == 0) return;
  queue_.select();
  queue_.launcher().launch(add_features_kernel, {dim3(residual.count), kMaxThreads},
                           {rows, first_row, features, residual});
}

}  // namespace tailrace::cuda

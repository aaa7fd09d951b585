#include "cuda/algebra/algebra.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kTile = 128;
constexpr int kDepth = 16;
constexpr int kGemmThreads = 256;
constexpr int kFetches = kTile * kDepth / kGemmThreads;
/// A thread makes 8 x 8 sums: in each direction, a run of 4 in each half of the tile.
constexpr int kOwn = 8;
constexpr int kThreadsAcross = kTile / kOwn;
constexpr int kJobThreads = 128;

__device__ int own_offset(int thread, int index) { return index / 4 * (kTile / 2) + thread * 4 + index % 4; }

/// The thread's share of `kDepth` rows of a tile, with zeros beyond the panel.
__device__ void fetch(const Panel& panel, int first_row, int first_column, float (&values)[kFetches]) {
  const int column = first_column + threadIdx.x % kTile;
#pragma unroll
  for (int index = 0; index < kFetches; ++index) {
    const int row = first_row + index * (kGemmThreads / kTile) + threadIdx.x / kTile;
    values[index] = row < panel.rows && column < panel.columns ? *panel.at(row, column) : 0;
  }
}

__device__ void read_own(const float* row, int thread, float (&values)[kOwn]) {
#pragma unroll
  for (int index = 0; index < kOwn; index += 4) {
    const float4 four = *reinterpret_cast<const float4*>(row + own_offset(thread, index));
    values[index] = four.x;
    values[index + 1] = four.y;
    values[index + 2] = four.z;
    values[index + 3] = four.w;
  }
}

// In full f32: the tensor cores' 10 bits can make a damped matrix of moments indefinite.
__global__ void __launch_bounds__(kGemmThreads, 2) panel_gemm_kernel(PanelGemm gemm) {
  __shared__ __align__(16) float left_tile[kDepth * kTile];
  __shared__ __align__(16) float right_tile[kDepth * kTile];
  wait_for_inputs();
  const int first_row = blockIdx.y * kTile;
  const int first_column = blockIdx.x * kTile;
  if (gemm.upper_only && first_column < first_row) return;
  const int down = threadIdx.x / kThreadsAcross;
  const int across = threadIdx.x % kThreadsAcross;

  float sums[kOwn][kOwn] = {};
  float next_left[kFetches];
  float next_right[kFetches];
  fetch(gemm.left, 0, first_row, next_left);
  fetch(gemm.right, 0, first_column, next_right);
  for (int done = 0; done < gemm.left.rows; done += kDepth) {
#pragma unroll
    for (int index = 0; index < kFetches; ++index) {
      left_tile[index * kGemmThreads + threadIdx.x] = next_left[index];
      right_tile[index * kGemmThreads + threadIdx.x] = next_right[index];
    }
    __syncthreads();
    fetch(gemm.left, done + kDepth, first_row, next_left);
    fetch(gemm.right, done + kDepth, first_column, next_right);
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      float left[kOwn];
      float right[kOwn];
      read_own(left_tile + step * kTile, down, left);
      read_own(right_tile + step * kTile, across, right);
#pragma unroll
      for (int index = 0; index < kOwn * kOwn; ++index) {
        sums[index / kOwn][index % kOwn] += left[index / kOwn] * right[index % kOwn];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int index = 0; index < kOwn * kOwn; ++index) {
    const int row = first_row + own_offset(down, index / kOwn);
    const int column = first_column + own_offset(across, index % kOwn);
    if (row < gemm.sums.rows && column < gemm.sums.columns) {
      *gemm.sums.at(row, column) += gemm.factor * sums[index / kOwn][index % kOwn];
    }
  }
}

template <typename Job>
struct JobArguments {
  Job job;
  int columns;
};

template <typename Job>
__global__ void job_kernel(JobArguments<Job> arguments) {
  wait_for_inputs();
  const int across = ceil_div(arguments.columns, kJobThreads);
  const int column = blockIdx.x % across * kJobThreads + threadIdx.x;
  if (column < arguments.columns) run_cell(arguments.job, blockIdx.x / across, column);
}

class GpuAlgebra final : public Algebra {
 public:
  explicit GpuAlgebra(GpuQueue& queue) : queue_(queue) {}

  void add_gemm(const PanelGemm& gemm) override {
    launch(panel_gemm_kernel, dim3(ceil_div(gemm.sums.columns, kTile), ceil_div(gemm.sums.rows, kTile)), kGemmThreads,
           gemm);
  }

  void run(const ColumnJob& job) override { std::visit(JobLauncher{*this}, job); }

 private:
  struct JobLauncher {
    GpuAlgebra& algebra;

    template <typename Job>
    void operator()(const Job& job) const {
      const JobExtent extent = job.extent();
      algebra.launch(job_kernel<Job>, dim3(extent.parts * ceil_div(extent.columns, kJobThreads)), kJobThreads,
                     JobArguments<Job>{job, extent.columns});
    }
  };

  template <typename Arguments>
  void launch(void (*kernel)(Arguments), dim3 blocks, int threads, const Arguments& arguments) {
    if (blocks.x == 0 || blocks.y == 0) return;
    queue_.select();
    queue_.launcher().launch(kernel, {blocks, threads}, arguments);
  }

  GpuQueue& queue_;
};

}  // namespace

std::unique_ptr<Algebra> create_algebra(GpuQueue& queue) { return std::make_unique<GpuAlgebra>(queue); }

}  // namespace tailrace::cuda

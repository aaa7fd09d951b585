// A learned drafter's small kernels. Those that choose its drafts are in choose.cu.
#include "cuda/rows/quads.cuh"
#include "cuda/rows/rows.h"
#include "cuda/speculation/drafting.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;

__device__ int thread_number() {
  let_next_kernel_start();
  wait_for_inputs();
  return blockIdx.x * kThreads + threadIdx.x;
}

LaunchShape threads_for(int count) { return {dim3(ceil_div(count, kThreads)), kThreads}; }

struct ShiftArguments {
  Batch batch;
  SlotStep step;
  BatchRow* rows;
};

__global__ void __launch_bounds__(kThreads) shift_kernel(const __grid_constant__ ShiftArguments arguments) {
  const int row = thread_number();
  if (row < arguments.batch.row_count) arguments.rows[row] = shifted_row(arguments.batch, arguments.step, row);
}

struct PassArguments {
  Batch batch;
  SlotStep step;
  DraftPass pass;
};

__global__ void __launch_bounds__(kThreads) begin_pass_kernel(const __grid_constant__ PassArguments arguments) {
  const int number = thread_number();
  if (number / kDraftRowWidth >= arguments.batch.sequence_count) return;
  begin_pass_entry(arguments.batch, arguments.step, arguments.pass, number / kDraftRowWidth, number % kDraftRowWidth);
}

struct ConvolveArguments {
  Rows input;
  Convolution convolution;
  const float4* base;
  Rows output;
};

/// A thread takes four values.
template <typename Output>
__global__ void __launch_bounds__(kThreads) convolve_kernel(const __grid_constant__ ConvolveArguments arguments) {
  const Convolution& convolution = arguments.convolution;
  const int width = arguments.input.width;
  const int quad = thread_number();
  const int row = blockIdx.y;
  if (4 * quad >= width) return;
  const RowQuads<Output> output(arguments.output, row);
  float4 sums = convolution.accumulate ? output.load(quad) : float4{};
  for (int tap = 0; tap < convolution.taps && tap <= row % convolution.block_rows; ++tap) {
    const int kernel = convolution.side * convolution.taps + tap;
    const float* own = static_cast<const float*>(convolution.coefficients.data) + row * convolution.coefficients.width;
    const auto at = [&](int index) { return own[(kernel * width + 4 * quad + index) / convolution.group_size]; };
    const float4 weights = arguments.base[kernel * width / 4 + quad] + float4{at(0), at(1), at(2), at(3)};
    sums = sums + weights * RowQuads<float>(arguments.input, row - tap).load(quad);
  }
  output.store(quad, sums);
}

struct AdoptArguments {
  SlotStep step;
  Rows drafts;
  int count;
  int overruling_match;
};

__global__ void __launch_bounds__(kThreads) adopt_kernel(const __grid_constant__ AdoptArguments arguments) {
  const int index = thread_number();
  if (index >= arguments.drafts.count) return;
  adopt_drafts(arguments.step, static_cast<const float*>(arguments.drafts.data), arguments.count,
               arguments.overruling_match, index);
}

}  // namespace

void GpuDraftOps::place_columns(const Rows& input, const Rows& output, int first_column) {
  cuda::place_columns(launcher(), input, output, first_column);
}

void GpuDraftOps::shift_tokens(const Batch& batch, const SlotStep& step, BatchRow* rows) {
  launcher().launch(shift_kernel, threads_for(batch.row_count), {batch, step, rows});
}

void GpuDraftOps::write_cache(const Rows& keys_and_values, const Batch& batch, KvCache& cache, const PagedLayer& layer,
                              const Rope& rope) {
  queue_.select();
  attention_.write_cache(keys_and_values, batch, static_cast<GpuCache&>(cache), layer, rope);
}

void GpuDraftOps::begin_pass(const Batch& batch, const SlotStep& step, const DraftPass& pass) {
  launcher().launch(begin_pass_kernel, threads_for(batch.sequence_count * kDraftRowWidth), {batch, step, pass});
}

void GpuDraftOps::convolve(const Rows& input, const Convolution& convolution, const Rows& output) {
  with_any_type(output.type, [&]<typename Output>(Output) {
    launcher().launch(convolve_kernel<Output>, {dim3(ceil_div(input.width / 4, kThreads), input.count), kThreads},
                      {input, convolution, quads_of(convolution.base), output});
  });
}

void GpuDraftOps::adopt(const SlotStep& step, const Rows& drafts, int count, int overruling_match) {
  launcher().launch(adopt_kernel, threads_for(drafts.count), {step, drafts, count, overruling_match});
}

}  // namespace tailrace::cuda

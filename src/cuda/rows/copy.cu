// The ops that move rows about. A block takes one row, or part of one.
#include "cuda/rows/quads.cuh"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;

template <typename Input, typename Output>
__device__ void copy_row(const Rows& input, int from, const Rows& output, int to, int first_column = 0) {
  constexpr int kBatch = 4;
  const RowQuads<Input> source(input, from);
  const RowQuads<Output> destination(output, to, first_column);
  const int quads = min(input.width, output.width) / 4;
  for (int first = threadIdx.x; first < quads; first += kBatch * kThreads) {
    float4 values[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) values[index] = source.load(min(first + index * kThreads, quads - 1));
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index * kThreads < quads) destination.store(first + index * kThreads, values[index]);
    }
  }
}

struct EmbedArguments {
  Rows table;
  int first_token;
  Batch batch;
  Rows residual;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) embed_kernel(const EmbedArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const Batch& batch = arguments.batch;
  const BatchRow row = batch.rows[blockIdx.x];
  const BatchSequence sequence = batch.sequences[row.sequence];
  const int entry = row.token - arguments.first_token;
  if (row.embedding_row >= 0 && batch.embeddings.count > 0) {
    copy_row<float, float>(batch.embeddings, row.embedding_row, arguments.residual, blockIdx.x);
  } else if (row.embedding_row < 0 && entry >= 0 && entry < arguments.table.count) {
    copy_row<T, float>(arguments.table, entry, arguments.residual, blockIdx.x);
  } else {
    const RowQuads<float> residual(arguments.residual, blockIdx.x);
    for (int quad = threadIdx.x; quad < arguments.residual.width / 4; quad += kThreads) residual.store(quad, {});
  }

  if (threadIdx.x != 0 || sequence.length == 0 || batch.page_tokens == nullptr) return;
  const int place = sequence.length - sequence.rows + static_cast<int>(blockIdx.x) - sequence.first_row;
  batch.history(sequence, place) = row.token;
}

struct GatherArguments {
  Rows input;
  /// Null takes the first row every time.
  const int32_t* indices;
  Rows output;
};

template <typename Output>
__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  copy_row<float, Output>(arguments.input, arguments.indices == nullptr ? 0 : arguments.indices[blockIdx.x],
                          arguments.output, blockIdx.x);
}

__global__ void __launch_bounds__(kThreads) scatter_kernel(const GatherArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  copy_row<float, float>(arguments.input, blockIdx.x, arguments.output, arguments.indices[blockIdx.x]);
}

struct PlaceArguments {
  Rows input;
  Rows output;
  int first_column;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) place_kernel(const PlaceArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  copy_row<float, T>(arguments.input, blockIdx.x, arguments.output, blockIdx.x, arguments.first_column);
}

struct GateArguments {
  Rows gates;
  Rows rows;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) gate_kernel(const GateArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int quad = blockIdx.y * kThreads + threadIdx.x;
  if (4 * quad >= arguments.rows.width) return;
  const float4 gate = RowQuads<T>(arguments.gates, blockIdx.x, arguments.gates.width - arguments.rows.width).load(quad);
  const auto sigmoid = [](float x) { return 1 / (1 + __expf(-x)); };
  const RowQuads<T> row(arguments.rows, blockIdx.x);
  row.store(quad, row.load(quad) * float4{sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)});
}

struct AddArguments {
  const float* values;
  float* sums;
  int width;
};

__global__ void __launch_bounds__(kThreads) add_kernel(const AddArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  const size_t index = static_cast<size_t>(blockIdx.x) * arguments.width + column;
  if (column < arguments.width) arguments.sums[index] += arguments.values[index];
}

}  // namespace

void embed(Launcher& launcher, const PackedMatrix& table, int first_token, const Batch& batch, const Rows& residual) {
  const Rows entries{table.weights, table.compute_type, table.outputs, table.inputs};
  with_type(table.compute_type, [&]<typename T>(T) {
    launcher.launch(embed_kernel<T>, {dim3(batch.row_count), kThreads}, {entries, first_token, batch, residual});
  });
}

void gather_rows(Launcher& launcher, const Rows& input, const std::int32_t* indices, const Rows& output) {
  with_any_type(output.type, [&]<typename Output>(Output) {
    launcher.launch(gather_kernel<Output>, {dim3(output.count), kThreads}, {input, indices, output});
  });
}

void scatter_rows(Launcher& launcher, const Rows& input, const std::int32_t* indices, const Rows& output) {
  launcher.launch(scatter_kernel, {dim3(input.count), kThreads}, {input, indices, output});
}

void place_columns(Launcher& launcher, const Rows& input, const Rows& output, int first_column) {
  with_type(output.type, [&]<typename T>(T) {
    launcher.launch(place_kernel<T>, {dim3(input.count), kThreads}, {input, output, first_column});
  });
}

void gate_rows(Launcher& launcher, const Rows& gates, const Rows& rows) {
  with_type(rows.type, [&]<typename T>(T) {
    launcher.launch(gate_kernel<T>, {dim3(rows.count, ceil_div(rows.width / 4, kThreads)), kThreads}, {gates, rows});
  });
}

void add_rows(Launcher& launcher, const Rows& rows, const Rows& sum) {
  launcher.launch(add_kernel, {dim3(sum.count, ceil_div(sum.width, kThreads)), kThreads},
                  {static_cast<const float*>(rows.data), static_cast<float*>(sum.data), sum.width});
}

void fill_rows(Launcher& launcher, const Vector& vector, const Rows& rows) {
  gather_rows(launcher, {static_cast<const GpuVector&>(vector).values, DType::f32, 1, rows.width}, nullptr, rows);
}

}  // namespace tailrace::cuda

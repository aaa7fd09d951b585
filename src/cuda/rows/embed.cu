#include "cuda/primitives.cuh"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 512;

__device__ float4* row_of(const Rows& rows, int row) {
  return static_cast<float4*>(rows.data) + static_cast<size_t>(row) * (rows.width / 4);
}

__device__ void copy_row(const Rows& input, int from, const Rows& output) {
  for (int quad = threadIdx.x; quad < output.width / 4; quad += kThreads) {
    row_of(output, blockIdx.x)[quad] = row_of(input, from)[quad];
  }
}

struct EmbedArguments {
  const std::byte* table;
  Batch batch;
  Rows residual;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) embed_kernel(const EmbedArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const Batch& batch = arguments.batch;
  const BatchRow row = batch.rows[blockIdx.x];
  const int token = row.token >= 0 ? row.token : batch.slot_tokens[-1 - row.token];

  if (row.embedding_row >= 0) {
    copy_row(batch.embeddings, row.embedding_row, arguments.residual);
  } else {
    const int quads = arguments.residual.width / 4;
    const uint2* embedding = reinterpret_cast<const uint2*>(arguments.table) + static_cast<size_t>(token) * quads;
    for (int quad = threadIdx.x; quad < quads; quad += kThreads) {
      row_of(arguments.residual, blockIdx.x)[quad] = unpack_quad<T>(embedding[quad]);
    }
  }

  if (threadIdx.x != kThreads - 1) return;
  const BatchSequence sequence = batch.sequences[row.sequence];
  if (sequence.length == 0) return;
  const int place = sequence.length - sequence.rows + static_cast<int>(blockIdx.x) - sequence.first_row;
  const size_t page = batch.pages[sequence.first_page + place / kPageTokens];
  batch.page_tokens[page * kPageTokens + place % kPageTokens] = token;
}

struct GatherArguments {
  Rows input;
  const int32_t* indices;
  Rows output;
};

__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  copy_row(arguments.input, arguments.indices[blockIdx.x], arguments.output);
}

}  // namespace

void embed(Launcher& launcher, const PackedMatrix& table, const Batch& batch, const Rows& residual) {
  with_type(table.compute_type, [&]<typename T>(T) {
    launcher.launch(embed_kernel<T>, {dim3(batch.row_count), kThreads}, {table.weights, batch, residual});
  });
}

void gather_rows(Launcher& launcher, const Rows& input, const std::int32_t* indices, const Rows& output) {
  launcher.launch(gather_kernel, {dim3(output.count), kThreads}, {input, indices, output});
}

}  // namespace tailrace::cuda

// A block takes one row, or part of one.
#include <algorithm>
#include <cfloat>

#include "cuda/block.cuh"
#include "cuda/rows/quads.cuh"
#include "cuda/rows/residual.h"
#include "cuda/sizes/packed.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostSumThreads = 1024;
constexpr int kHeldQuads = kWidestNormedSum / 4 / kMostSumThreads;

struct NormValues {
  /// Null for no norm.
  const float4* weight;
  float epsilon;
};

NormValues values_of_norm(const Norm* norm) {
  return norm == nullptr ? NormValues{} : NormValues{quads_of(norm->weight.get()), norm->epsilon};
}

struct SumArguments {
  Rows term;
  Rows other;
  Rows base;
  Rows results[3];
  NormValues norm;
  NormValues term_norm;
  NormValues other_norm;
  float base_factor;
  float factor;
  const BatchRow* text_rows;
};

/// A thread's share of a row, with zeros past its end.
struct HeldRow {
  float4 quads[kHeldQuads] = {};

  static __device__ int place(int held) { return held * blockDim.x + threadIdx.x; }

  __device__ __forceinline__ HeldRow(const float4* row, int width) {
#pragma unroll
    for (int held = 0; held < kHeldQuads; ++held) {
      if (row != nullptr && 4 * place(held) < width) quads[held] = row[place(held)];
    }
  }
  __device__ __forceinline__ explicit HeldRow(const Rows& rows)
      : HeldRow(rows.count == 0 ? nullptr : start_of(rows), rows.width) {}

  static __device__ float4* start_of(const Rows& rows) {
    return static_cast<float4*>(rows.data) + static_cast<size_t>(blockIdx.x) * (rows.width / 4);
  }

  __device__ __forceinline__ void normalize(const HeldRow& weights, float epsilon, int width) {
    float squares = 0;
#pragma unroll
    for (const float4 quad : quads) squares += sum_of_squares(quad);
    const float scale = rsqrtf(block_sum(squares) / width + epsilon);
#pragma unroll
    for (int held = 0; held < kHeldQuads; ++held) quads[held] = quads[held] * scale * weights.quads[held];
  }
};

template <bool kHasOther>
__global__ void __launch_bounds__(kMostSumThreads) add_normed_kernel(const __grid_constant__ SumArguments arguments) {
  const int width = arguments.term.width;
  let_next_kernel_start();
  const HeldRow first_weights(kHasOther ? arguments.term_norm.weight : arguments.norm.weight, width);
  wait_for_inputs();
  HeldRow term(arguments.term);
  if constexpr (kHasOther) {
    HeldRow other(arguments.other);
    term.normalize(first_weights, arguments.term_norm.epsilon, width);
    other.normalize({arguments.other_norm.weight, width}, arguments.other_norm.epsilon, width);
#pragma unroll
    for (int held = 0; held < kHeldQuads; ++held) term.quads[held] = term.quads[held] + other.quads[held];
  }
  const HeldRow base(arguments.base);
  if (arguments.norm.weight != nullptr) {
    term.normalize(kHasOther ? HeldRow(arguments.norm.weight, width) : first_weights, arguments.norm.epsilon, width);
  }
  const bool is_spared = arguments.text_rows != nullptr && arguments.text_rows[blockIdx.x].embedding_row >= 0;
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    if (4 * HeldRow::place(held) >= width) break;
    const float4 sum =
        (base.quads[held] * arguments.base_factor + term.quads[held]) * (is_spared ? 1 : arguments.factor);
#pragma unroll
    for (const Rows& result : arguments.results) {
      if (result.count > 0) HeldRow::start_of(result)[HeldRow::place(held)] = sum;
    }
  }
}

struct CapArguments {
  Rows logits;
  float cap;
};

constexpr int kCapsAThread = 8;

__global__ void __launch_bounds__(kThreads) cap_kernel(const CapArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int width = arguments.logits.width;
  float* row = static_cast<float*>(arguments.logits.data) + static_cast<size_t>(blockIdx.x) * width;
  const int first = blockIdx.y * kCapsAThread * kThreads + threadIdx.x;
  float logits[kCapsAThread];
#pragma unroll
  for (int turn = 0; turn < kCapsAThread; ++turn) {
    logits[turn] = first + turn * kThreads < width ? row[first + turn * kThreads] : NAN;
  }
#pragma unroll
  for (int turn = 0; turn < kCapsAThread; ++turn) {
    if (fabsf(logits[turn]) < FLT_MAX)
      row[first + turn * kThreads] = arguments.cap * tanhf(logits[turn] / arguments.cap);
  }
}

struct ColumnArguments {
  Rows from;
  int from_column;
  Rows to;
  int to_column;
  int columns;
};

__global__ void __launch_bounds__(kThreads) copy_columns_kernel(const ColumnArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kVectorValues;
  const auto vector_in = [&](const Rows& rows, int first) {
    return static_cast<uint4*>(rows.data) +
           (static_cast<size_t>(blockIdx.x) * rows.width + first + column) / kVectorValues;
  };
  if (column < arguments.columns) {
    *vector_in(arguments.to, arguments.to_column) = *vector_in(arguments.from, arguments.from_column);
  }
}

struct TableGateArguments {
  Rows gates;
  Rows table;
  int first_column;
  Rows output;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) gate_columns_kernel(const TableGateArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const auto gelu = [](float x) { return x / 2 * (1 + tanhf(0.7978845608F * (x + 0.044715F * x * x * x))); };
  for (int quad = threadIdx.x; 4 * quad < arguments.gates.width; quad += kThreads) {
    const float4 gate = RowQuads<float>(arguments.gates, blockIdx.x).load(quad);
    const float4 entry = RowQuads<float>(arguments.table, blockIdx.x, arguments.first_column).load(quad);
    RowQuads<T>(arguments.output, blockIdx.x)
        .store(quad, float4{gelu(gate.x), gelu(gate.y), gelu(gate.z), gelu(gate.w)} * entry);
  }
}

struct ReplaceArguments {
  const BatchRow* from;
  BatchRow* to;
  int count;
  int token;
};

__global__ void __launch_bounds__(kThreads) replace_rows_kernel(const ReplaceArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= arguments.count) return;
  BatchRow row = arguments.from[index];
  if (row.embedding_row >= 0) row.token = arguments.token;
  row.embedding_row = -1;
  arguments.to[index] = row;
}

/// The blocks with a y of 0 take the queries, and the others the keys.
struct JointArguments {
  Rows qkv;
  float* mean_squares;
  struct Part {
    int first_column;
    int columns;
    /// Of the sum of squares.
    float share;
    NormValues norm;
  } parts[2];
};

JointArguments joint_arguments(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) {
  return {qkv,
          static_cast<float*>(mean_squares.data),
          {{0, norms.query_columns, 1.0F / norms.all_query_columns, values_of_norm(norms.query)},
           {norms.query_columns, norms.key_columns, norms.counts_keys ? 1.0F / norms.all_key_columns : 0,
            values_of_norm(norms.key)}}};
}

template <typename T>
__global__ void __launch_bounds__(kThreads) mean_squares_kernel(const __grid_constant__ JointArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const JointArguments::Part& part = arguments.parts[blockIdx.y];
  const RowQuads<T> row(arguments.qkv, blockIdx.x, part.first_column);
  float squares = 0;
  for (int quad = threadIdx.x; 4 * quad < part.columns; quad += kThreads) squares += sum_of_squares(row.load(quad));
  squares = block_sum(squares);
  if (threadIdx.x < kMeanSquaresWidth / 2) {
    arguments.mean_squares[blockIdx.x * kMeanSquaresWidth + 2 * threadIdx.x + blockIdx.y] =
        threadIdx.x == 0 ? squares * part.share : 0;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) joint_norms_kernel(const __grid_constant__ JointArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const JointArguments::Part& part = arguments.parts[blockIdx.y];
  const RowQuads<T> row(arguments.qkv, blockIdx.x, part.first_column);
  const float scale = rsqrtf(arguments.mean_squares[blockIdx.x * kMeanSquaresWidth + blockIdx.y] + part.norm.epsilon);
  for (int quad = threadIdx.x; 4 * quad < part.columns; quad += kThreads) {
    row.store(quad, row.load(quad) * scale * part.norm.weight[quad]);
  }
}

struct GrowthArguments {
  Rows qkv;
  int columns;
  const BatchRow* rows;
  QueryGrowth growth;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) grow_queries_kernel(const GrowthArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int periods = arguments.rows[blockIdx.x].position / arguments.growth.period;
  if (periods == 0) return;
  const float factor = 1 + arguments.growth.rate * log1pf(static_cast<float>(periods));
  const RowQuads<T> row(arguments.qkv, blockIdx.x);
  for (int quad = threadIdx.x; 4 * quad < arguments.columns; quad += kThreads) row.store(quad, row.load(quad) * factor);
}

}  // namespace

void GpuResidualOps::add_normed(const Rows& term, const NormedSum& how, const Rows& sum) {
  const int threads = round_up(ceil_div(term.width / 4, kHeldQuads), kWarpLanes);
  launch(how.other.count > 0 ? add_normed_kernel<true> : add_normed_kernel<false>, {dim3(term.count), threads},
         {term,
          how.other,
          how.base,
          {sum, how.copies[0], how.copies[1]},
          values_of_norm(how.norm),
          values_of_norm(how.term_norm),
          values_of_norm(how.other_norm),
          how.base_factor,
          how.factor,
          how.text_rows});
}

void GpuResidualOps::cap_logits(const Rows& logits, float cap) {
  launch(cap_kernel, {dim3(logits.count, ceil_div(logits.width, kCapsAThread * kThreads)), kThreads}, {logits, cap});
}

void GpuResidualOps::copy_columns(const Rows& from, int from_column, const Rows& to, int to_column, int columns) {
  launch(copy_columns_kernel, {dim3(from.count, ceil_div(columns, kVectorValues * kThreads)), kThreads},
         {from, from_column, to, to_column, columns});
}

void GpuResidualOps::gate_columns(const Rows& gates, const Rows& table, int first_column, const Rows& output) {
  with_type(output.type, [&]<typename T>(T) {
    launch(gate_columns_kernel<T>, {dim3(gates.count), kThreads}, {gates, table, first_column, output});
  });
}

void GpuResidualOps::replace_embedding_rows(const Batch& batch, int token, BatchRow* rows) {
  launch(replace_rows_kernel, {dim3(ceil_div(batch.row_count, kThreads)), kThreads},
         {batch.rows, rows, batch.row_count, token});
}

void GpuResidualOps::grow_queries(const Rows& qkv, int columns, const BatchRow* rows, const QueryGrowth& growth) {
  with_type(qkv.type, [&]<typename T>(T) {
    launch(grow_queries_kernel<T>, {dim3(qkv.count), kThreads}, {qkv, columns, rows, growth});
  });
}

void GpuResidualOps::find_mean_squares(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) {
  with_type(qkv.type, [&]<typename T>(T) {
    launch(mean_squares_kernel<T>, {dim3(qkv.count, 2), kThreads}, joint_arguments(qkv, norms, mean_squares));
  });
}

void GpuResidualOps::apply_joint_norms(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) {
  with_type(qkv.type, [&]<typename T>(T) {
    launch(joint_norms_kernel<T>, {dim3(qkv.count, 2), kThreads}, joint_arguments(qkv, norms, mean_squares));
  });
}

}  // namespace tailrace::cuda

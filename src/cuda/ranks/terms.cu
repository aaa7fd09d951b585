#include "cuda/ranks/terms.h"
#include "cuda/rows/quads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;

/// fp16 then holds a million, and is still finer than bf16 down to 0.0001.
template <typename T>
constexpr float kTermScale = kIsHalf<T> ? 1.0F / 16 : 1;

struct Arguments {
  Rows rows;
  Rows residual;
  Rows terms;
};

template <typename T, bool kPacks>
__global__ void __launch_bounds__(kThreads) terms_kernel(const Arguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const int quad = blockIdx.y * kThreads + threadIdx.x;
  if (quad >= arguments.rows.width / 4) return;
  const RowQuads<float> row(arguments.rows, blockIdx.x);
  const RowQuads<float> residual(arguments.residual, blockIdx.x);
  const RowQuads<T> terms(arguments.terms, blockIdx.x);
  if constexpr (kPacks) {
    const float4 old = arguments.residual.count > 0 ? residual.load(quad) : float4{};
    terms.store(quad, (row.load(quad) + old * -1) * kTermScale<T>);
  } else {
    const float4 sum = residual.load(quad) + terms.load(quad) * (1 / kTermScale<T>);
    residual.store(quad, sum);
    row.store(quad, sum);
  }
}

template <bool kPacks>
void launch(Launcher& launcher, const Arguments& arguments) {
  const dim3 blocks(arguments.rows.count, ceil_div(arguments.rows.width / 4, kThreads));
  with_type(arguments.terms.type, [&]<typename T>(T) {
    launcher.launch(terms_kernel<T, kPacks>, {blocks, kThreads}, arguments);
  });
}

}  // namespace

void pack_terms(Launcher& launcher, const Rows& rows, const Rows& residual, const Rows& terms) {
  launch<true>(launcher, {rows, residual, terms});
}

void add_packed_terms(Launcher& launcher, const Rows& terms, const Rows& residual, const Rows& rows) {
  launch<false>(launcher, {rows, residual, terms});
}

}  // namespace tailrace::cuda

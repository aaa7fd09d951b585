#pragma once

#include <memory>
#include <utility>

#include "cuda/runtime.h"

namespace tailrace::cuda {

using GraphNodes = std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)>;

/// Makes a CUDA graph of a chain of kernels without capturing a stream. While any stream captures, another thread that
/// synchronises the GPU gets an error, and can crash inside the driver.
class GraphBuilder {
 public:
  GraphBuilder();

  /// With `overlaps`, by programmatic dependent launch. Throws StreamNeeded if this CUDA has no such edges.
  void add(const void* kernel, const LaunchShape& shape, const void* arguments, bool overlaps);
  GraphNodes finish() { return std::move(graph_); }

 private:
  GraphNodes graph_{nullptr, cudaGraphDestroy};
  cudaGraphNode_t last_ = nullptr;
};

}  // namespace tailrace::cuda

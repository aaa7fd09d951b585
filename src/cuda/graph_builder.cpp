#include "cuda/graph_builder.h"

namespace tailrace::cuda {
namespace {

constexpr const char* kBuildingGraph = "building a CUDA graph";

void add_overlapping_edge([[maybe_unused]] cudaGraph_t graph, [[maybe_unused]] cudaGraphNode_t from,
                          [[maybe_unused]] cudaGraphNode_t to) {
#if CUDART_VERSION < 12030
  throw StreamNeeded();
#else
  cudaGraphEdgeData edge{};
  edge.from_port = cudaGraphKernelNodePortProgrammatic;
  edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION < 13000
  check(cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1), kBuildingGraph);
#else
  check(cudaGraphAddDependencies(graph, &from, &to, &edge, 1), kBuildingGraph);
#endif
#endif
}

}  // namespace

GraphBuilder::GraphBuilder() {
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0), kBuildingGraph);
  graph_.reset(graph);
}

void GraphBuilder::add(const void* kernel, const LaunchShape& shape, const void* arguments, bool overlaps) {
  void* argument_list = const_cast<void*>(arguments);
  cudaKernelNodeParams launch{};
  launch.func = const_cast<void*>(kernel);
  launch.gridDim = shape.blocks;
  launch.blockDim = dim3(shape.threads);
  launch.sharedMemBytes = shape.shared_bytes;
  launch.kernelParams = &argument_list;
  const bool waits_whole = last_ != nullptr && !overlaps;
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddKernelNode(&node, graph_.get(), waits_whole ? &last_ : nullptr, waits_whole ? 1 : 0, &launch),
        kBuildingGraph);
  if (shape.cluster_blocks > 1) {
    cudaLaunchAttributeValue cluster{};
    cluster.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
    check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &cluster), kBuildingGraph);
  }
  if (last_ != nullptr && overlaps) add_overlapping_edge(graph_.get(), last_, node);
  last_ = node;
}

}  // namespace tailrace::cuda

// GPUs, drivers and libraries that the test machine need not have: the decisions, and the kernels that follow them.
#include "cuda/support.h"

#include <dlfcn.h>
#include <gmock/gmock.h>

#include <future>

#include "base/error.h"
#include "base/machine.h"
#include "cuda/caller_context.h"
#include "cuda/cuda_device.h"
#include "cuda/sizes/attention_plan.h"
#include "cuda/sizes/weights.h"
#include "ops/linear_check.h"

namespace tailrace::ops {
namespace {

using cuda::GpuFacts;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

GpuFacts facts_of(const char* name, int capability, int multiprocessors, int cublas = 0) {
  return {.name = name,
          .compute_capability = capability,
          .multiprocessors = multiprocessors,
          .driver_version = 12020,
          .build_version = 12080,
          .native_code = {80, 90},
          .cublas_version = [cublas] {
            EXPECT_GT(cublas, 0) << "cuBLASLt was loaded for nothing, which slows the start";
            return cublas;
          }};
}

TEST(GpuSupport, PtxNeedsADriverAsNewAsTheToolkit) {
  EXPECT_THAT(cuda::code_problem(facts_of("Tesla T4", 75, 40)), HasSubstr("8.0 (Ampere)"));
  EXPECT_EQ(cuda::code_problem(facts_of("NVIDIA L4", 89, 58)), "");
  EXPECT_THAT(cuda::notices_for(facts_of("NVIDIA L4", 89, 58)), IsEmpty());

  GpuFacts blackwell = facts_of("NVIDIA GB10", 121, 48);
  EXPECT_THAT(cuda::code_problem(blackwell), HasSubstr("CUDA 12.2 cannot compile the PTX of CUDA 12.8"));
  blackwell.native_code.push_back(100);
  blackwell.driver_version = 12080;
  EXPECT_EQ(cuda::code_problem(blackwell), "");
  EXPECT_THAT(cuda::notices_for(blackwell), ElementsAre(HasSubstr("TAILRACE_CUDA_ARCHS=121")));
  blackwell.native_code.push_back(120);
  blackwell.driver_version = 12020;
  EXPECT_EQ(cuda::code_problem(blackwell), "");
  EXPECT_THAT(cuda::notices_for(blackwell), IsEmpty());
}

TEST(GpuSupport, ABuildWithoutAmpereHasNoPtx) {
  GpuFacts facts = facts_of("NVIDIA H100", 90, 132);
  facts.native_code = {90};
  facts.driver_version = facts.build_version;
  EXPECT_EQ(cuda::code_problem(facts), "");
  for (const int capability : {89, 120}) {
    facts.compute_capability = capability;
    EXPECT_THAT(cuda::code_problem(facts),
                testing::AllOf(HasSubstr("has no code"), HasSubstr(concat("TAILRACE_CUDA_ARCHS=", capability))));
  }
}

TEST(GpuSupport, SizesThatNoKernelTakesAreRefusedWhilePlanning) {
  cuda::GpuWeightList weights;
  MatrixSource source{{{RandomMatrix({DType::f16}, 16, 20, false, 1).stored(), 0, 16}}};
  EXPECT_THAT([&] { weights.add_matrix(source, DType::f16); },
              ThrowsMessage<CheckpointError>(HasSubstr("has 20 inputs")));
  source.padded = true;
  EXPECT_NO_THROW(weights.add_matrix(source, DType::f16));

  EXPECT_THAT([] { cuda::cache_page_bytes({1, 1, 1, 80}); }, ThrowsMessage<CheckpointError>(HasSubstr("have 80")));
  const auto plan_tower = [](int head_dim) {
    Needs needs = small_needs(1, DType::f16);
    needs.span_head_dim = head_dim;
    Arena arena;
    cuda::carve_attention_plan(arena, {.multiprocessors = 58}, needs);
  };
  EXPECT_NO_THROW(plan_tower(80));
  EXPECT_THAT([&] { plan_tower(72); }, ThrowsMessage<CheckpointError>(HasSubstr("have 72")));
}

TEST(GpuSupport, AnOldCublasIsNotCalledWhereItCanTrap) {
  for (const auto& [name, capability, multiprocessors] :
       {std::tuple{"NVIDIA H20", 90, 78}, {"NVIDIA H100 MIG 3g.40gb", 90, 60}, {"NVIDIA A100 MIG 1g.5gb", 80, 14}}) {
    const GpuFacts old = facts_of(name, capability, multiprocessors, 120402);
    EXPECT_FALSE(cuda::may_use_cublas(old)) << name;
    EXPECT_THAT(cuda::notices_for(old), ElementsAre(HasSubstr("nvidia-cublas-cu12"))) << name;
    EXPECT_NE(cuda::fp8_problem(old), "") << name;
    EXPECT_TRUE(cuda::may_use_cublas(facts_of(name, capability, multiprocessors, 120405))) << name;
  }
  EXPECT_TRUE(cuda::may_use_cublas(facts_of("NVIDIA H200", 90, 132)));
  EXPECT_TRUE(cuda::may_use_cublas(facts_of("NVIDIA A10G", 86, 80)));
}

TEST(GpuSupport, Fp8NeedsTheHardwareAndTheLibrary) {
  EXPECT_THAT(cuda::fp8_problem(facts_of("NVIDIA A800", 80, 108)), HasSubstr("has no FP8"));
  EXPECT_THAT(cuda::fp8_problem(facts_of("NVIDIA L20", 89, 92, 120100)), HasSubstr("12.1 update 1"));
  EXPECT_EQ(cuda::fp8_problem(facts_of("NVIDIA L20", 89, 92, 120103)), "");
  EXPECT_EQ(cuda::fp8_problem(facts_of("NVIDIA H100", 90, 132)), "");
}

TEST(GpuSupport, GraphsOverlapLaunchesFromDriver545) {
  GpuFacts hopper = facts_of("NVIDIA H100", 90, 132);
  EXPECT_FALSE(cuda::may_overlap_in_graphs(hopper));
  hopper.driver_version = 12030;
  EXPECT_TRUE(cuda::may_overlap_in_graphs(hopper));
}

TEST(GpuSupport, CachedFilesAreFreeMemoryOnAnIntegratedGpu) {
  GpuFacts facts = facts_of("NVIDIA GB10", 121, 48);
  EXPECT_EQ(cuda::usable_bytes(facts, 3, [] { return 100; }), 3);
  facts.integrated = true;
  EXPECT_EQ(cuda::usable_bytes(facts, 3, [] { return 100; }), 100);
}

class OtherGpus : public OpTest {
 protected:
  static cuda::Gpu first_gpu() { return cuda::survey({}).gpus.front(); }

  /// The library cannot be opened, so any call to it throws.
  static Rig open_without_cublas(const cuda::Gpu& gpu) {
    return Rig(cuda::open_gpu(gpu, GetParam().path, "/no/libcublasLt.so"));
  }

  template <typename... Arguments>
  static int call_driver(const char* name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name))(arguments...);
  }

  static void* current_context() {
    void* context = nullptr;
    call_driver("cuCtxGetCurrent", &context);
    return context;
  }

  static int synchronize_elsewhere() {
    const auto synchronize = [context = current_context()] {
      call_driver("cuCtxSetCurrent", context);
      return call_driver("cuCtxSynchronize");
    };
    return std::async(std::launch::async, synchronize).get();
  }
};
INSTANTIATE_TEST_SUITE_P(, OtherGpus, testing::Values(Target{true, "sm80"}, Target{true, "sm90"}),
                         [](const auto& instance) { return instance.param.name(); });

TEST_P(OtherGpus, OurKernelsStandInForAnOldCublas) {
  cuda::Gpu gpu = first_gpu();
  gpu.name = "NVIDIA H100 MIG 3g.40gb";
  gpu.cublas_version = [] { return 120103; };
  Rig own = open_without_cublas(gpu);
  for (const Format format : {Format{DType::f16}, {DType::f16, 128}}) {
    for (const unsigned flags : {0U, kBiased | kAccumulated, kGated | kNormed, unsigned{kWideOutput}}) {
      check_linear(
          GetParam(), own,
          {.format = format, .stored_outputs = {400}, .inputs = 896, .flags = flags, .row_counts = {9, 130, 700}});
    }
  }
  check_linear(GetParam(), own, {{DType::bf16}, {1001}, 576, kNormed | kWideOutput});
}

TEST_P(OtherGpus, AnIntegratedOneCountsTheHostsMemory) {
  cuda::Gpu gpu = first_gpu();
  gpu.integrated = true;
  const auto free_bytes = static_cast<double>(open_without_cublas(gpu).device().free_bytes());
  EXPECT_NEAR(free_bytes, static_cast<double>(available_memory()), 1e9);
  EXPECT_THAT(std::getenv("CUDA_MODULE_LOADING"), testing::NotNull());
}

/// Adds the same GEMM three times under one key, and returns how often the ops were enqueued.
int add_three_times(Rig& rig, const std::function<void(int call)>& midway) {
  Device& device = rig.device();
  const auto matrix = rig.load({{{RandomMatrix({DType::f16, 128}, 256, 256, false, 1).stored(), 0, 256}}}, DType::f16);
  Needs needs = small_needs(20, DType::f16);
  needs.matrices = {{matrix.get(), 20}};
  device.reserve(needs);
  const Tensor input = rig.input(Random(1).table(20, 256, 1), DType::f16);
  const auto add_twice = [&](const Tensor& sums, const std::function<void()>& between) {
    device.linear(input.rows, *matrix, sums.rows, {.accumulate = true});
    between();
    device.linear(input.rows, *matrix, sums.rows, {.accumulate = true});
  };
  const Tensor direct = rig.output(Table(20, 256), DType::f32);
  const Tensor in_graph = rig.output(Table(20, 256), DType::f32);
  int calls = 0;
  for (int step = 0; step < 3; ++step) {
    add_twice(direct, [] {});
    device.run_graph(1, [&] { add_twice(in_graph, [&] { midway(++calls); }); });
    EXPECT_TRUE(equals(rig.read(in_graph), rig.read(direct))) << "step " << step;
  }
  return calls;
}

TEST_P(OtherGpus, GraphsWorkWithoutOverlap) {
  cuda::Gpu gpu = first_gpu();
  gpu.driver_version = 12020;
  Rig own = open_without_cublas(gpu);
  EXPECT_EQ(add_three_times(own, [](int /*call*/) {}), 1);
}

TEST_P(OtherGpus, AnotherThreadMaySynchronizeWhileAGraphIsBuilt) {
  const auto midway = [](int call) { EXPECT_TRUE(call > 1 || synchronize_elsewhere() == 0); };
  // Where graphs cannot be built with overlap, the second call is a capture.
  EXPECT_LE(add_three_times(rig(), midway), 2);
}

TEST_P(OtherGpus, ASpoiledCaptureRunsWithoutAGraphAndIsMadeAgain) {
  const Tensor from = rig().input(std::vector<int>(4));
  const Tensor to = rig().output(std::vector<int>(4));
  // The copy needs the stream, so the calls are: a build, the spoiled capture, a plain run, a build and a capture.
  const auto midway = [&](int call) {
    rig().device().upload(to.memory.get(), from.memory.get(), from.bytes);
    EXPECT_TRUE(call != 2 || synchronize_elsewhere() != 0);
  };
  EXPECT_EQ(add_three_times(rig(), midway), 5);
}

TEST_P(OtherGpus, ACallerGetsItsContextBack) {
  rig().device().free_bytes();
  void* ours = current_context();
  std::async(std::launch::async, [&] {
    {
      const cuda::CallerContext kept;
      rig().device().free_bytes();
      EXPECT_EQ(current_context(), ours);
    }
    EXPECT_EQ(current_context(), nullptr);
  }).get();
  {
    const cuda::CallerContext kept;
    call_driver("cuCtxSetCurrent", static_cast<void*>(nullptr));
  }
  EXPECT_EQ(current_context(), ours);
}

}  // namespace
}  // namespace tailrace::ops

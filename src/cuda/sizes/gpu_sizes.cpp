#include "cuda/sizes/gpu_sizes.h"

#include "cuda/sizes/routes.h"
#include "cuda/sizes/weights.h"
#include "device/common/expert_scratch.h"

namespace tailrace::cuda {
namespace {

/// What the driver takes as work first runs: kernels' code, cuBLASLt's among it, and CUDA graphs.
constexpr std::size_t kDriverBytes = std::size_t{384} << 20U;
/// Each size of batch has a second graph, with the adapters' kernels.
constexpr std::size_t kLoraGraphBytes = std::size_t{128} << 20U;

}  // namespace

// A tower takes an image of any usual tile budget at once.
DeviceTraits GpuSizes::traits() const {
  return {.runs_ahead = true,
          .sequences = 1024,
          .prompt_rows = 1 << 16,
          .tower_rows = 18432,
          .input_multiple = kInputMultiple,
          .gemm_intensity = limits_.hopper ? 75.0 : 40.0,
          .attention_intensity = limits_.hopper ? 16.0 : 12.0};
}

int GpuSizes::padded_decode_count(int count) const {
  if (count <= kMostGemvRows) return count;
  return round_up(count, count <= 64 ? 8 : count <= 256 ? 16 : 32);
}

std::size_t GpuSizes::workspace_bytes(const Needs& needs) const {
  Arena arena;
  const bool has_lora_graphs = carve_workspace(arena, needs).lora.plan.tile_count > 0;
  return arena.bytes() + kDriverBytes + (has_lora_graphs ? kLoraGraphBytes : 0);
}

Workspace GpuSizes::carve_workspace(Arena& arena, const Needs& needs) const {
  return {carve_linear_scratch(arena, limits_, needs),
          carve_attention_plan(arena, limits_, needs),
          carve_wide_scratch(arena, limits_, needs),
          carve_sampler_scratch(arena, needs),
          carve_lora_scratch(arena, needs),
          arena.take_arena(ExpertScratch::bytes(needs, needs.attention.compute_type)),
          carve_delta_net_scratch(arena, needs)};
}

}  // namespace tailrace::cuda

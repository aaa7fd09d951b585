#include "backends/planned_gpus.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "cuda/sizes/gpu_sizes.h"
#include "cuda/sizes/weights.h"

namespace tailrace {
namespace {

/// Gone before we measure: the driver's reserve and our context, and NCCL's buffers.
constexpr std::size_t kContextBytes = std::size_t{768} << 20U;
constexpr std::size_t kNcclBytes = std::size_t{768} << 20U;

class PlannedGpu final : public cuda::GpuSizes {
 public:
  PlannedGpu(std::size_t total_bytes, std::size_t taken_bytes)
      : GpuSizes({.multiprocessors = 142}),
        total_bytes_(total_bytes),
        taken_bytes_(std::min(taken_bytes, total_bytes)) {}

  std::string description() const override { return "a GPU of " + describe_bytes(static_cast<double>(total_bytes_)); }
  std::size_t free_bytes() const override { return total_bytes_ - taken_bytes_; }
  std::unique_ptr<WeightList> create_weight_list() override { return std::make_unique<cuda::GpuWeightList>(); }

 private:
  std::size_t total_bytes_;
  std::size_t taken_bytes_;
};

}  // namespace

PlannedGpus plan_gpus(const DeviceOptions& options, std::size_t total_bytes) {
  PlannedGpus planned;
  planned.places = options.devices;
  if (planned.places.empty()) {
    planned.places.resize(options.tp);
    std::iota(planned.places.begin(), planned.places.end(), 0);
  }
  const auto ranks = static_cast<int>(planned.places.size());
  const bool is_one_gpu = std::ranges::count(planned.places, planned.places.front()) == ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    planned.devices.push_back(std::make_unique<PlannedGpu>(total_bytes, kContextBytes + (is_one_gpu ? 0 : kNcclBytes)));
  }
  planned.communicators = cpu::create_communicators(ranks);
  return planned;
}

}  // namespace tailrace

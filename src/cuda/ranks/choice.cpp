#include <cstdlib>
#include <set>

#include "base/error.h"
#include "cuda/cuda_device.h"
#include "cuda/ranks/communicators.h"
#include "cuda/ranks/transports.h"

namespace tailrace::cuda {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Communicators join_by_checked_copies(std::span<Device* const> devices, CopyRoute route, const char* failure) {
  Communicators joined = join_by_copies(devices, route);
  if (!carries_data(devices, joined)) throw DeviceError(failure);
  return joined;
}

}  // namespace

Communicators create_communicators(std::span<Device* const> devices, const World& world,
                                   const std::vector<std::string>& library_folders) {
  const Transport nccl{"through NCCL", [&] { return join_by_nccl(devices, world, library_folders); }};
  const Transport peer{"by peer copies", [&] {
                         return join_by_checked_copies(
                             devices, CopyRoute::direct,
                             "Copies between the GPUs corrupt data. Turn off ACS or the IOMMU on this PCIe host.");
                       }};
  const Transport host{"through host memory", [&] {
                         return join_by_checked_copies(
                             devices, CopyRoute::through_host,
                             "Copies through host memory corrupt data. Check the GPUs with nvidia-smi, or use tp=1.");
                       }};

  std::set<int> gpus;
  for (Device* device : devices) gpus.insert(queue_of(*device).gpu());
  const bool one_process = std::ssize(devices) == world.ranks;
  const bool share_a_gpu = gpus.size() < devices.size();
  const bool nccl_may_share = environment("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  const std::string forced = environment("TAILRACE_TRANSPORT");
  if (one_process && (forced == "peer" || forced == "host")) return (forced == "peer" ? peer : host).join();
  if (!forced.empty() && forced != "nccl") {
    throw InvalidArgumentError(concat("TAILRACE_TRANSPORT is '", forced,
                                      "'. Unset it, or set it to nccl, or on one machine to peer or host."));
  }
  if (share_a_gpu && !nccl_may_share) {
    if (!one_process || forced == "nccl") {
      throw DeviceError("Through NCCL each rank needs a GPU of its own. List no GPU twice in `devices`.");
    }
    // Within one GPU there is no link to distrust.
    return gpus.size() == 1 ? join_by_copies(devices, CopyRoute::direct) : join_by_first({peer, host});
  }
  return !one_process || nccl_may_share || forced == "nccl" ? nccl.join() : join_by_first({nccl, peer, host});
}

}  // namespace tailrace::cuda

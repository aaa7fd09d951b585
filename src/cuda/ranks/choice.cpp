#include <cstdlib>
#include <set>
#include <string_view>

#include "base/error.h"
#include "cuda/cuda_device.h"
#include "cuda/ranks/communicators.h"

namespace tailrace::cuda {

Communicators create_communicators(std::span<Device* const> devices, const World& world,
                                   const std::vector<std::string>& library_folders) {
  std::vector<CardQueue*> queues;
  std::set<int> cards;
  for (Device* device : devices) cards.insert(queues.emplace_back(&queue_of(*device))->card());
  const bool one_process = std::ssize(devices) == world.ranks;

  const char* nccl_may_share = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  const bool share_through_nccl = nccl_may_share != nullptr && std::string_view(nccl_may_share) == "1";
  if (cards.size() < devices.size() && !share_through_nccl) {
    if (one_process) return join_by_copies(queues);
    throw DeviceError("Across several machines each rank needs a card of its own. List no card twice in `devices`.");
  }
  try {
    return join_by_nccl(queues, world, library_folders);
  } catch (const DeviceError& error) {
    if (!one_process || share_through_nccl) throw;
    Communicators slower = join_by_copies(queues);
    slower.warning =
        concat(error.what(), " Until then the cards exchange their sums by plain copies, which is slower.");
    return slower;
  }
}

}  // namespace tailrace::cuda

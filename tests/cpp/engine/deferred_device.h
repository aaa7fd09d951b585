#pragma once

#include <atomic>
#include <memory>

#include "device/device.h"

namespace tailrace {

/// When a deferred device does the work that it is given. A GPU may do either, or anything between.
enum class Pace : std::uint8_t {
  /// Only what a waited fence needs, and only then.
  latest,
  /// At once.
  earliest,
};

/// What a test sees of a deferred device, and how it steers it.
struct DeviceProbe {
  std::atomic<int> steps = 0;
  std::atomic<int> graph_launches = 0;
  std::atomic<int> padding_rows = 0;
  /// Steps enqueued while an earlier one had not been waited for.
  std::atomic<int> steps_ahead = 0;
  /// Waits at whose end a GPU would have had more work to go on with.
  std::atomic<int> covered_waits = 0;
  std::atomic<int> uploads = 0;
  /// Uploads that would make the host wait for a GPU.
  std::atomic<int> unstaged_uploads = 0;
  /// Rows given to the adapters, summed over the GEMMs.
  std::atomic<int> adapted_rows = 0;
  std::atomic<int> downloads = 0;
  std::atomic<std::size_t> bytes_uploaded = 0;
  std::atomic<int> buffers = 0;
  std::atomic<std::size_t> bytes_allocated = 0;
  std::atomic<bool> destroyed = false;

  std::atomic<std::size_t> free_bytes = std::size_t{1} << 30U;
  /// The device fails for good when it comes to run this step, counted from 1.
  std::atomic<int> failing_step = 0;
  /// If not 0, one transfer in so many fails, and leaves rubbish where it was to write.
  std::atomic<int> failing_transfers = 0;
};

DeviceTraits gpu_traits();

/// The CPU, behaving as a GPU does: it queues copies and ops, pads decode batches, and runs a graph's ops with their
/// captured arguments. New memory holds rubbish. It throws DeviceError at any breach of the contract that it sees.
std::unique_ptr<Device> create_deferred_device(Pace pace, DeviceProbe& probe);

}  // namespace tailrace

#include "cuda/weights/transfer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>
#include <tuple>

#include "cuda/runtime.h"

namespace tailrace::cuda {
namespace {

/// Eight threads read cached files about as fast as the link to the card takes them.
constexpr std::size_t kMaxReaders = 8;
constexpr std::size_t kSlotsEach = 2;

struct Queue {
  std::vector<Transfer> transfers;
  std::atomic<std::size_t> next = 0;
  std::atomic<std::uint64_t> bytes_read = 0;

  void abandon() { next = transfers.size(); }
};

/// Reads into one pinned slot while the other is being copied. One staging slot suffices, as a stream keeps order.
void read_until_empty(int card, Queue& queue, std::byte* pinned, std::byte* staging, std::size_t slot_bytes) {
  check(cudaSetDevice(card), "selecting the card");
  const OwnedStream stream = create_stream();
  const std::array<OwnedEvent, kSlotsEach> copied{create_event(), create_event()};
  for (std::size_t turn = 0;; ++turn) {
    const std::size_t index = queue.next++;
    if (index >= queue.transfers.size()) break;
    const Transfer& transfer = queue.transfers[index];
    std::byte* slot = pinned + turn % kSlotsEach * slot_bytes;
    cudaEvent_t slot_free = copied[turn % kSlotsEach].get();
    check(cudaEventSynchronize(slot_free), "copying weights");
    transfer.source->read(transfer.offset, {slot, transfer.bytes});
    check(cudaMemcpyAsync(staging, slot, transfer.bytes, cudaMemcpyHostToDevice, stream.get()), "copying weights");
    check(cudaEventRecord(slot_free, stream.get()), "copying weights");
    transfer.consume(staging, stream.get());
    queue.bytes_read += transfer.bytes;
  }
  check(cudaStreamSynchronize(stream.get()), "repacking weights");
}

}  // namespace

void run_transfers(int card, std::vector<Transfer> transfers, const LoadProgress& progress) {
  std::ranges::sort(transfers, {}, [](const Transfer& each) { return std::tie(each.source->name(), each.offset); });
  std::uint64_t total_bytes = 0;
  std::size_t slot_bytes = 0;
  for (const Transfer& transfer : transfers) {
    total_bytes += transfer.bytes;
    slot_bytes = std::max(slot_bytes, round_up(transfer.bytes, 4096));
  }
  const std::size_t reader_count = std::min<std::size_t>(kMaxReaders, 1 + total_bytes / (4 * kTransferBytes));
  const Buffer staging = allocate_on_card(reader_count * slot_bytes);
  const Buffer pinned = allocate_pinned(reader_count * kSlotsEach * slot_bytes);

  Queue queue{std::move(transfers)};
  std::vector<std::future<void>> readers;
  try {
    for (std::size_t reader = 0; reader < reader_count; ++reader) {
      readers.push_back(std::async(std::launch::async, [&, reader] {
        try {
          read_until_empty(card, queue, pinned.get() + reader * kSlotsEach * slot_bytes,
                           staging.get() + reader * slot_bytes, slot_bytes);
        } catch (...) {
          queue.abandon();
          throw;
        }
      }));
    }
    for (std::future<void>& reader : readers) {
      while (reader.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
        if (progress) progress(queue.bytes_read, total_bytes);
      }
      reader.get();
    }
  } catch (...) {
    queue.abandon();
    readers.clear();
    cudaDeviceSynchronize();  // Copies in flight still use the buffers. The first error is the one to report.
    throw;
  }
  if (progress) progress(total_bytes, total_bytes);
}

}  // namespace tailrace::cuda

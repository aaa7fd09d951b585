#include "cuda/weights/transfer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "base/file.h"
#include "base/given_source.h"
#include "cuda/runtime.h"

namespace tailrace::cuda {
namespace {

/// Eight threads read cached files about as fast as the link to the GPU takes them.
constexpr std::size_t kMaxReaders = 8;
constexpr std::size_t kSlotsEach = 2;

/// The transfers of one range, in order of their GPUs, or of adjacent ranges for one GPU.
struct Read {
  const ByteSource* source;
  std::uint64_t offset;
  std::size_t bytes;
  std::span<const Transfer> transfers;

  /// Experts come as thousands of small tensors, whose calls to the driver would take longer than their bytes.
  bool join(const Read& next) {
    constexpr std::size_t kAlignment = 16;
    const auto is_on_one_gpu = [gpu = transfers.front().gpu](const Read& read) {
      return read.transfers.front().gpu == gpu && read.transfers.back().gpu == gpu;
    };
    if (next.source != source || next.offset != offset + bytes || bytes % kAlignment != 0 ||
        bytes + next.bytes > kTransferBytes || !is_on_one_gpu(*this) || !is_on_one_gpu(next) ||
        dynamic_cast<const File*>(source) == nullptr) {
      return false;
    }
    bytes += next.bytes;
    transfers = {transfers.data(), transfers.size() + next.transfers.size()};
    return true;
  }
};

struct Queue {
  std::vector<Read> reads;
  std::size_t slot_bytes = 0;
  std::atomic<std::size_t> next = 0;
  std::atomic<std::uint64_t> bytes_read = 0;

  void abandon() { next = reads.size(); }
};

/// A reader's way onto one GPU. One staging slot suffices, as a stream keeps order.
struct Lane {
  std::byte* staging = nullptr;
  OwnedStream stream = create_stream();
  std::array<OwnedEvent, kSlotsEach> copied{create_event(), create_event()};
};

void select_gpu(int gpu) { check(cudaSetDevice(gpu), "selecting the GPU"); }

/// Where a copy to a GPU can take them from. Null if they are absent.
const std::byte* find_or_read(const Read& range, std::byte* slot) {
  const auto* lent = dynamic_cast<const LentSource*>(range.source);
  if (lent != nullptr && lent->gpu_bytes() != nullptr) return lent->gpu_bytes() + range.offset;
  try {
    range.source->read(range.offset, {slot, range.bytes});
  } catch (const AbsentBytesError&) {
    return nullptr;
  }
  return slot;
}

/// Reads into one pinned slot while the other is being copied. `staging` has a slot a reader on each GPU.
void read_until_empty(Queue& queue, std::size_t reader, std::byte* pinned, const std::map<int, Buffer>& staging) {
  std::map<int, Lane> lanes;
  for (const auto& [gpu, memory] : staging) {
    select_gpu(gpu);
    lanes[gpu].staging = memory.get() + reader * queue.slot_bytes;
  }
  for (std::size_t turn = 0;; turn = (turn + 1) % kSlotsEach) {
    const std::size_t index = queue.next++;
    if (index >= queue.reads.size()) break;
    const Read& range = queue.reads[index];
    std::byte* slot = pinned + (reader * kSlotsEach + turn) * queue.slot_bytes;
    for (const auto& [gpu, lane] : lanes) check(cudaEventSynchronize(lane.copied[turn].get()), "copying weights");
    const std::byte* bytes = find_or_read(range, slot);
    if (bytes == nullptr) continue;
    int staged_on = -1;
    for (const Transfer& transfer : range.transfers) {
      const Lane& lane = lanes.at(transfer.gpu);
      if (std::exchange(staged_on, transfer.gpu) != transfer.gpu) {
        select_gpu(transfer.gpu);
        check(cudaMemcpyAsync(lane.staging, bytes, range.bytes, cudaMemcpyDefault, lane.stream.get()),
              "copying weights");
        check(cudaEventRecord(lane.copied[turn].get(), lane.stream.get()), "copying weights");
      }
      transfer.consume(lane.staging + (transfer.offset - range.offset), lane.stream.get());
    }
    queue.bytes_read += range.bytes;
  }
  for (const auto& [gpu, lane] : lanes) check(cudaStreamSynchronize(lane.stream.get()), "repacking weights");
}

}  // namespace

void run_transfers(std::vector<Transfer> transfers, const LoadProgress& progress) {
  const auto range_of = [](const Transfer& each) {
    return std::tie(each.source->name(), each.source, each.offset, each.bytes);
  };
  std::ranges::sort(transfers, {}, [&](const Transfer& each) { return std::pair(range_of(each), each.gpu); });
  Queue queue;
  std::map<int, Buffer> staging;
  std::uint64_t total_bytes = 0;
  for (auto first = transfers.begin(); first != transfers.end();) {
    const auto end =
        std::find_if(first, transfers.end(), [&](const Transfer& each) { return range_of(each) != range_of(*first); });
    const Read read{first->source, first->offset, first->bytes, {first, end}};
    if (queue.reads.empty() || !queue.reads.back().join(read)) queue.reads.push_back(read);
    queue.slot_bytes = std::max(queue.slot_bytes, round_up(queue.reads.back().bytes, 4096));
    total_bytes += first->bytes;
    for (; first != end; ++first) staging.try_emplace(first->gpu);
  }
  const std::size_t reader_count = std::min<std::size_t>(kMaxReaders, 1 + total_bytes / (4 * kTransferBytes));
  for (auto& [gpu, memory] : staging) {
    select_gpu(gpu);
    memory = allocate_on_gpu(reader_count * queue.slot_bytes);
  }
  const Buffer pinned = allocate_pinned(reader_count * kSlotsEach * queue.slot_bytes);

  std::vector<std::future<void>> readers;
  try {
    for (std::size_t reader = 0; reader < reader_count; ++reader) {
      readers.push_back(std::async(std::launch::async, [&, reader] {
        try {
          read_until_empty(queue, reader, pinned.get(), staging);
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
    // Copies in flight still use the buffers. The first error is the one to report.
    for (const auto& [gpu, memory] : staging) {
      if (cudaSetDevice(gpu) == cudaSuccess) cudaDeviceSynchronize();
    }
    throw;
  }
  if (progress) progress(total_bytes, total_bytes);
}

}  // namespace tailrace::cuda

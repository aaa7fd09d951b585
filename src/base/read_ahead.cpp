#include "base/read_ahead.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <tuple>

namespace tailrace {
namespace {

/// They wait for the storage rather than compute, so their number ignores the cores.
constexpr std::size_t kReaders = 8;
/// Long enough for the system's own read-ahead to get going.
constexpr std::uint64_t kPieceBytes = std::uint64_t{32} << 20U;
constexpr std::size_t kBytesBetweenCounts = std::size_t{1} << 20U;
constexpr std::chrono::milliseconds kBetweenReports(50);

std::vector<ByteRange> ordered_pieces(std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges, {},
                    [](const ByteRange& range) { return std::tie(range.source->name(), range.source, range.offset); });
  std::vector<ByteRange> pieces;
  for (const ByteRange& range : ranges) {
    const std::uint64_t end = range.offset + range.bytes;
    std::uint64_t start = range.offset;
    if (!pieces.empty() && pieces.back().source == range.source) {
      start = std::max(start, pieces.back().offset + pieces.back().bytes);
    }
    for (; start < end; start += kPieceBytes)
      pieces.push_back({range.source, start, std::min(kPieceBytes, end - start)});
  }
  return pieces;
}

void bring_in(const ByteRange& piece, std::atomic<std::uint64_t>& read, const std::atomic<bool>& abandoned) {
  constexpr std::size_t kPageBytes = 4096;
  const volatile std::byte* pages = piece.source->map().data() + piece.offset;
  for (std::size_t start = 0; start < piece.bytes && !abandoned; start += kBytesBetweenCounts) {
    const std::size_t end = std::min<std::size_t>(piece.bytes, start + kBytesBetweenCounts);
    for (std::size_t offset = start; offset < end; offset += kPageBytes) {
      [[maybe_unused]] const std::byte touched = pages[offset];
    }
    read += end - start;
  }
}

}  // namespace

void read_ahead(std::vector<ByteRange> ranges,
                const std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)>& progress) {
  const std::vector<ByteRange> pieces = ordered_pieces(std::move(ranges));
  std::uint64_t in_all = 0;
  for (const ByteRange& piece : pieces) in_all += piece.bytes;
  std::atomic<std::size_t> next = 0;
  std::atomic<std::uint64_t> read = 0;
  std::atomic<bool> abandoned = false;
  std::vector<std::future<void>> readers;
  try {
    while (readers.size() < std::min<std::uint64_t>(kReaders, 1 + in_all / kPieceBytes)) {
      readers.push_back(std::async(std::launch::async, [&] {
        for (std::size_t index = next++; index < pieces.size(); index = next++) {
          bring_in(pieces[index], read, abandoned);
        }
      }));
    }
    for (std::future<void>& reader : readers) {
      while (reader.wait_for(kBetweenReports) != std::future_status::ready) progress(read, in_all);
      reader.get();
    }
  } catch (...) {
    abandoned = true;
    throw;
  }
  progress(in_all, in_all);
}

}  // namespace tailrace

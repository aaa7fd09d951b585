#include "cpu/packed_weights.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <optional>

#include "base/arithmetic.h"
#include "base/file.h"
#include "base/file_watch.h"
#include "cpu/cache_folder.h"
#include "cpu/memory.h"

// A cache file is every matrix's packed bytes, then their checksum, then all their recipes.
namespace tailrace::cpu {
namespace {

using Progress = std::function<void(double)>;
using Packed = std::shared_ptr<const std::byte>;

/// Fewer are packed again in a few milliseconds.
constexpr std::size_t kLeastCachedBytes = std::size_t{8} << 20U;
/// A huge page. A file that is written in whole ones can be mapped with them, which makes it faster to read.
constexpr std::size_t kPieceBytes = std::size_t{2} << 20U;
constexpr std::size_t kBytesAtOnce = 4 * kPieceBytes;

/// Fletcher's sums, which keep up with memory. They tell damage, not forgery.
std::uint64_t checksum_of_piece(std::span<const std::byte> bytes, std::uint64_t place) {
  using Line = std::array<std::uint64_t, 8>;
  Line sums{};
  Line sums_of_sums{};
  const auto add = [&](const std::byte* start, std::size_t count) {
    Line line{};
    std::memcpy(line.data(), start, count);
    for (std::size_t i = 0; i < line.size(); ++i) sums_of_sums[i] += sums[i] += line[i];
  };
  const std::size_t whole = bytes.size() / sizeof(Line) * sizeof(Line);
  for (std::size_t start = 0; start < whole; start += sizeof(Line)) add(bytes.data() + start, sizeof(Line));
  add(bytes.data() + whole, bytes.size() - whole);
  std::uint64_t mixed = place + 1;
  for (std::size_t i = 0; i < sums.size(); ++i) mixed = mix_bits(mix_bits(mixed + sums[i]) + sums_of_sums[i]);
  return mixed;
}

/// Of the bytes at `offset`, a multiple of kPieceBytes. Those of a file's parts add up to the whole's.
std::uint64_t checksum(std::span<const std::byte> bytes, std::size_t offset, ThreadPool& pool) {
  std::atomic<std::uint64_t> sum = 0;
  pool.for_each(static_cast<int>(ceil_div(bytes.size(), kPieceBytes)), [&](int piece, int /*thread*/) {
    const std::size_t start = piece * kPieceBytes;
    sum += checksum_of_piece(bytes.subspan(start, std::min(kPieceBytes, bytes.size() - start)), offset + start);
  });
  return sum;
}

class Provider {
 public:
  Provider(std::span<Packable* const> weights, ThreadPool& pool, const Progress& progress)
      : weights_(weights), pool_(pool), progress_(progress) {
    for (const Packable* matrix : weights) bytes_ += matrix->packed_bytes();
  }

  Packed provide() {
    const CacheFolder folder = CacheFolder::from_environment();
    if (bytes_ >= kLeastCachedBytes && folder.is_on() && read_recipes()) {
      if (Packed found = find(folder)) return found;
      if (Packed written = write(folder)) return written;
    }
    const Buffer memory = allocate_pages(bytes_);
    pack_all([&](std::size_t done) { return memory.get() + done; }, [](std::size_t /*done*/) { return true; });
    return memory;
  }

 private:
  std::size_t file_bytes() const { return bytes_ + sizeof(std::uint64_t) + recipes_.size(); }

  /// False unless all have one.
  bool read_recipes() {
    return std::ranges::all_of(weights_, [&](const Packable* matrix) {
      const std::string recipe = matrix->recipe();
      recipes_ += recipe + '\n';
      return !recipe.empty();
    });
  }

  std::string trailer(std::uint64_t sum) const {
    return std::string(reinterpret_cast<const char*>(&sum), sizeof sum) + recipes_;
  }

  /// Null if it cannot be mapped.
  std::shared_ptr<const File> open(const std::filesystem::path& path) const {
    try {
      auto file = std::make_shared<const File>(path);
      return file->map().size() == file_bytes() ? file : nullptr;
    } catch (const CheckpointError&) {
      return nullptr;
    }
  }

  Packed find(const CacheFolder& folder) const {
    const std::shared_ptr<const File> file = open(folder.path_of(recipes_));
    if (!file) return nullptr;
    read_ahead({{file.get(), 0, file->size()}}, [&](std::uint64_t read, std::uint64_t in_all) {
      // Leaves something to show should the file prove damaged.
      progress_(0.9 * static_cast<double>(read) / static_cast<double>(in_all));
    });
    const std::byte* start = file->map().data();
    const std::string wanted = trailer(checksum({start, bytes_}, 0, pool_));
    if (std::memcmp(start + bytes_, wanted.data(), wanted.size()) != 0) return nullptr;
    folder.mark_used(recipes_);
    return {file, start};
  }

  Packed write(const CacheFolder& folder) const {
    CacheDraft draft(folder, recipes_, file_bytes());
    if (!draft.is_sound()) return nullptr;
    std::size_t largest_block = 0;
    for (const Packable* matrix : weights_) largest_block = std::max(largest_block, matrix->block_bytes());
    const Buffer pending = allocate_pages(kPieceBytes + kBytesAtOnce + largest_block);
    std::size_t written = 0;
    std::uint64_t sum = 0;
    pack_all([&](std::size_t done) { return pending.get() + (done - written); },
             [&](std::size_t done) {
               const std::size_t count = (done == bytes_ ? done : done / kPieceBytes * kPieceBytes) - written;
               sum += checksum({pending.get(), count}, written, pool_);
               draft.append({pending.get(), count});
               written += count;
               std::memmove(pending.get(), pending.get() + count, done - written);
               return draft.is_sound();
             });
    const std::string end = trailer(sum);
    draft.append(std::as_bytes(std::span(end)));
    const std::shared_ptr<const File> file = draft.is_sound() ? open(draft.path()) : nullptr;
    if (!file) return nullptr;
    FileWatch::current()->check();  // Later loads would trust whatever was packed.
    draft.publish();
    read_ahead({{file.get(), 0, file->size()}}, [](std::uint64_t, std::uint64_t) {});
    return {file, file->map().data()};
  }

  /// Packs a few blocks at a time to `place(bytes done before)`, for as long as `take(bytes done after)` says.
  void pack_all(const std::function<std::byte*(std::size_t)>& place,
                const std::function<bool(std::size_t)>& take) const {
    std::size_t done = 0;
    for (const Packable* matrix : weights_) {
      const std::vector<ByteRange> consumed = matrix->consumed_ranges();
      read_ahead(consumed, [](std::uint64_t, std::uint64_t) {});
      const auto at_once = static_cast<int>(ceil_div(kBytesAtOnce, matrix->block_bytes()));
      for (int first = 0; first < matrix->block_count(); first += at_once) {
        const int count = std::min(at_once, matrix->block_count() - first);
        matrix->pack(first, count, place(done), pool_);
        done += count * matrix->block_bytes();
        if (!take(done)) return;
        progress_(static_cast<double>(done) / static_cast<double>(bytes_));
      }
      for (const ByteRange& range : consumed) range.source->release(range.offset, range.bytes);
    }
  }

  std::span<Packable* const> weights_;
  ThreadPool& pool_;
  const Progress& progress_;
  std::size_t bytes_ = 0;
  std::string recipes_;
};

}  // namespace

void provide_packed(std::span<Packable* const> weights, ThreadPool& pool, const Progress& progress) {
  if (weights.empty()) return;
  const Packed all = Provider(weights, pool, progress).provide();
  const std::byte* next = all.get();
  for (Packable* matrix : weights) {
    matrix->adopt({all, next});
    next += matrix->packed_bytes();
  }
}

}  // namespace tailrace::cpu

#include "checkpoint/rounded_matrix.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "base/half.h"
#include "base/machine.h"
#include "base/thread_pool.h"

// The loops below are written for the compiler to vectorise. Without FMA, each version gives the same bits.
#ifdef __x86_64__
#define TAILRACE_WIDE_LOOPS [[gnu::target_clones("avx2", "default")]]
#else
#define TAILRACE_WIDE_LOOPS
#endif

namespace tailrace {
namespace {

/// Change it with the arithmetic, since devices cache what they pack.
constexpr int kRoundingVersion = 1;

constexpr int kWordNibbles = 8;
constexpr int kTopNibble = 15;
/// Inputs come in runs of this many, and a group is one, two or four runs.
constexpr int kRunInputs = 32;
constexpr int kMostGroupInputs = 128;
/// Dense rows are read in batches that stay in a core's cache.
constexpr int kBatchWeights = 1 << 16;

constexpr std::uint32_t kFloatSign = 0x80000000U;
/// fp16's least normal number.
constexpr float kLeastScale = 0x1p-14F;
/// Larger weights, infinities and NaNs count as this, so that no rounded weight overflows fp16.
constexpr float kLargestWeight = 0x1p14F;

/// A group's 16 values are (nibble - zero) * scale.
struct GroupGrid {
  /// bf16.
  std::uint16_t scale = 0;
  std::uint8_t zero = 0;
};

/// The bits of element `index` as a float.
template <DType Type>
[[gnu::always_inline]] inline std::uint32_t widened_bits(const std::byte* elements, int index) {
  std::conditional_t<Type == DType::f32, std::uint32_t, std::uint16_t> stored = 0;
  std::memcpy(&stored, elements + index * sizeof stored, sizeof stored);
  const std::uint32_t bits = stored;
  if constexpr (Type == DType::f16) {
    // As `f16_to_float`, but without branches. Infinities and NaNs come out as 65536 or more.
    const auto magnitude = static_cast<std::int32_t>(bits & 0x7fffU);
    const std::uint32_t normal = (magnitude << 13U) + (112U << 23U);
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const std::uint32_t is_subnormal = magnitude < 0x400 ? ~0U : 0U;
    return (subnormal & is_subnormal) | (normal & ~is_subnormal) | (bits & 0x8000U) << 16U;
  }
  return Type == DType::bf16 ? bits << 16U : bits;
}

/// For weights from -`below` to `above`.
[[gnu::always_inline]] inline GroupGrid grid_over(float below, float above) {
  const float step = std::max((below + above) * (1.0F / kTopNibble), kLeastScale);
  // Rounded up, so that the grid still spans the weights.
  const auto scale = static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(step) + 0xffffU) >> 16U);
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative.
  return {scale, static_cast<std::uint8_t>(below / bf16_to_float(scale) + 0.5F)};
}

/// Widens a group into `weights`, and returns its grid.
template <DType Type>
[[gnu::always_inline]] inline GroupGrid widen_group(const std::byte* dense, int count, float* __restrict weights) {
  // As signed integers the largest bits are the highest weight's, and as unsigned ones the lowest's.
  std::int32_t highest = 0;
  std::uint32_t lowest = kFloatSign;
  for (int i = 0; i < count; ++i) {
    const std::uint32_t stored = widened_bits<Type>(dense, i);
    const std::uint32_t bits =
        std::min(stored & ~kFloatSign, std::bit_cast<std::uint32_t>(kLargestWeight)) | (stored & kFloatSign);
    highest = std::max(highest, static_cast<std::int32_t>(bits));
    lowest = std::max(lowest, bits);
    weights[i] = std::bit_cast<float>(bits);
  }
  return grid_over(-std::bit_cast<float>(lowest), std::bit_cast<float>(highest));
}

TAILRACE_WIDE_LOOPS void round_groups(const std::byte* dense, DType type, int groups, int group_size,
                                      GroupGrid* __restrict grids, std::byte* __restrict packed) {
  // Each pass takes several groups, so that none waits for the divisions that find its grid.
  constexpr int kAtOnce = 16;
  std::array<float, std::size_t{kAtOnce} * kMostGroupInputs> weights{};
  std::array<std::uint8_t, weights.size()> nibbles{};
  const std::size_t size = group_size;
  for (; groups > 0; groups -= kAtOnce) {
    const std::size_t count = std::min(groups, kAtOnce);
    for (std::size_t group = 0; group < count; ++group, dense += size * size_of(type)) {
      float* own = &weights[group * size];
      grids[group] = type == DType::bf16  ? widen_group<DType::bf16>(dense, group_size, own)
                     : type == DType::f16 ? widen_group<DType::f16>(dense, group_size, own)
                                          : widen_group<DType::f32>(dense, group_size, own);
    }
    for (std::size_t group = 0; group < count; ++group) {
      const float inverse = 1 / bf16_to_float(grids[group].scale);
      const float offset = static_cast<float>(grids[group].zero) + 0.5F;
      for (std::size_t i = group * size; i < (group + 1) * size; ++i) {
        nibbles[i] = static_cast<std::uint8_t>(std::min(static_cast<int>(weights[i] * inverse + offset), kTopNibble));
      }
    }
    const std::size_t pairs = count * size / 2;
    for (std::size_t i = 0; i < pairs; ++i)
      packed[i] = static_cast<std::byte>(nibbles[2 * i] | nibbles[2 * i + 1] << 4U);
    packed += pairs;
    grids += count;
  }
}

/// Rounds rows on request, from any thread. It remembers their grids, which are a hundredth of the dense bytes, so that
/// the scales and zero points cost nothing once the weights have been read.
class RowRounder {
 public:
  RowRounder(const StoredMatrix& dense, int group_size)
      : dense_(dense.weight), rows_(dense.outputs), inputs_(dense.inputs), group_size_(group_size) {}

  const std::string& file() const { return dense_.source->name(); }
  int rows() const { return rows_; }
  std::size_t groups() const { return inputs_ / group_size_; }
  std::size_t row_bytes() const { return inputs_ / 2; }

  std::string identity(const char* part) const {
    const std::string stored = dense_.source->identity();
    if (stored.empty()) return {};
    return concat(part, " of rounding ", kRoundingVersion, " of ", name_of(dense_.type), " at ", dense_.offset, " of ",
                  stored);
  }

  /// Calls `take(offset, bytes)` with the packed weights of rows `first` to `end`, a batch at a time.
  void round(int first, int end, const auto& take) {
    const int at_once = std::min(batch_rows(), end - first);
    const std::size_t dense_row_bytes = inputs_ * size_of(dense_.type);
    std::vector<std::byte> dense(at_once * dense_row_bytes);
    std::vector<std::byte> packed(at_once * row_bytes());
    std::vector<GroupGrid> grids(at_once * groups());
    for (int row = first; row < end; row += at_once) {
      const int count = std::min(at_once, end - row);
      dense_.source->read(dense_.offset + row * dense_row_bytes, {dense.data(), count * dense_row_bytes});
      round_groups(dense.data(), dense_.type, static_cast<int>(count * groups()), group_size_, grids.data(),
                   packed.data());
      remember(row, count, grids.data());
      take(row * row_bytes(), std::span(packed).first(count * row_bytes()));
    }
  }

  /// Of every row. They last as long as this object.
  const std::vector<GroupGrid>& grids() {
    for (int row = first_unknown(0); row < rows_; row = first_unknown(row)) {
      round(row, std::min(row + batch_rows(), rows_), [](std::uint64_t, std::span<const std::byte>) {});
    }
    return grids_;
  }

 private:
  int batch_rows() const { return static_cast<int>(std::max<std::size_t>(1, kBatchWeights / inputs_)); }

  int first_unknown(int from) {
    const std::lock_guard lock(mutex_);
    if (known_.empty()) return from;
    return static_cast<int>(std::find(known_.begin() + from, known_.end(), false) - known_.begin());
  }

  void remember(int first, int count, const GroupGrid* grids) {
    const std::lock_guard lock(mutex_);
    grids_.resize(rows_ * groups());
    known_.resize(rows_);
    for (int row = first; row < first + count; ++row, grids += groups()) {
      // Others may be reading a known row.
      if (!known_[row]) std::copy_n(grids, groups(), &grids_[row * groups()]);
      known_[row] = true;
    }
  }

  StoredTensor dense_;
  int rows_;
  std::size_t inputs_;
  int group_size_;
  std::mutex mutex_;
  std::vector<GroupGrid> grids_;
  std::vector<bool> known_;
};

class RoundedWeights final : public ByteSource {
 public:
  explicit RoundedWeights(std::shared_ptr<RowRounder> rounder)
      : rounder_(std::move(rounder)), name_(concat("rounded weights of ", rounder_->file())) {}

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return rounder_->rows() * rounder_->row_bytes(); }
  std::string identity() const override { return rounder_->identity("weights"); }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    const std::uint64_t end = offset + destination.size();
    const std::uint64_t row_bytes = rounder_->row_bytes();
    rounder_->round(static_cast<int>(offset / row_bytes), static_cast<int>(ceil_div(end, row_bytes)),
                    [&](std::uint64_t start, std::span<const std::byte> bytes) {
                      const std::uint64_t from = std::max(start, offset);
                      const std::uint64_t count = std::min(start + bytes.size(), end) - from;
                      std::ranges::copy(bytes.subspan(from - start, count), destination.subspan(from - offset).begin());
                    });
  }

  std::span<const std::byte> map() const override {
    constexpr std::uint64_t kTaskBytes = 1 << 20;
    const std::lock_guard lock(copy_mutex_);
    if (!copy_) copy_ = std::make_unique_for_overwrite<std::byte[]>(size());
    if (!is_filled_) {
      // Whoever maps it waits for all of it, so the threads must be our own.
      const auto tasks = static_cast<int>(ceil_div(size(), kTaskBytes));
      static const int kCores = usable_cores(allowed_cpus());
      ThreadPool(std::min(tasks, kCores)).for_each(tasks, [&](int task, int /*thread*/) {
        const std::uint64_t start = task * kTaskBytes;
        read(start, {copy_.get() + start, std::min(kTaskBytes, size() - start)});
      });
      is_filled_ = true;
    }
    return {copy_.get(), size()};
  }

  /// The pages go but the addresses stay, for the next `map` to fill.
  void release(std::uint64_t /*offset*/, std::uint64_t bytes) const override {
    const std::lock_guard lock(copy_mutex_);
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    void* start = copy_.get();
    std::size_t length = size();
    if (!is_filled_ || bytes < size() || std::align(page, page, start, length) == nullptr) return;
    is_filled_ = false;
    ::madvise(start, length / page * page, MADV_DONTNEED);
  }

 private:
  std::shared_ptr<RowRounder> rounder_;
  std::string name_;
  mutable std::mutex copy_mutex_;
  mutable std::unique_ptr<std::byte[]> copy_;
  mutable bool is_filled_ = false;
};

/// The scales, then the zero points.
class RoundedGrids final : public ByteSource {
 public:
  /// The GPU's loader reads sources in order of name. This one sorts after all rounded weights, which find the grids.
  explicit RoundedGrids(std::shared_ptr<RowRounder> rounder)
      : rounder_(std::move(rounder)), name_(concat("scales and zero points of ", rounder_->file())) {}

  std::uint64_t scale_bytes() const { return count() * size_of(DType::bf16); }

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return scale_bytes() + count() / 2; }
  std::string identity() const override { return rounder_->identity("grids"); }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    std::ranges::copy(map().subspan(offset, destination.size()), destination.begin());
  }

  std::span<const std::byte> map() const override {
    const std::lock_guard lock(copy_mutex_);
    if (copy_.empty()) copy_ = laid_out(rounder_->grids());
    return copy_;
  }

 private:
  std::uint64_t count() const { return rounder_->rows() * rounder_->groups(); }

  std::vector<std::byte> laid_out(const std::vector<GroupGrid>& grids) const {
    std::vector<std::byte> bytes(size());
    const std::size_t groups = rounder_->groups();
    std::byte* zeros = bytes.data() + scale_bytes();
    for (std::size_t row = 0; std::cmp_less(row, rounder_->rows()); ++row) {
      for (std::size_t group = 0; group < groups; ++group) {
        const GroupGrid& grid = grids[row * groups + group];
        std::memcpy(&bytes[(row * groups + group) * sizeof grid.scale], &grid.scale, sizeof grid.scale);
        const std::size_t nibble = (row / kWordNibbles * groups + group) * kWordNibbles + row % kWordNibbles;
        zeros[nibble / 2] |= std::byte{grid.zero} << (nibble % 2 * 4);
      }
    }
    return bytes;
  }

  std::shared_ptr<RowRounder> rounder_;
  std::string name_;
  mutable std::mutex copy_mutex_;
  mutable std::vector<std::byte> copy_;
};

}  // namespace

bool can_round(const StoredMatrix& matrix) {
  return matrix.format == WeightFormat::dense && matrix.outputs % kWordNibbles == 0 && matrix.inputs % kRunInputs == 0;
}

std::shared_ptr<const StoredMatrix> rounded_matrix(const StoredMatrix& dense) {
  auto matrix = std::make_shared<StoredMatrix>(dense);
  matrix->format = WeightFormat::packed_int4;
  matrix->group_size = std::gcd(dense.inputs, kMostGroupInputs);
  const int groups = dense.inputs / matrix->group_size;
  const auto rounder = std::make_shared<RowRounder>(dense, matrix->group_size);
  const auto grids = std::make_shared<RoundedGrids>(rounder);
  const std::string& name = dense.weight.name;
  matrix->weight = {
      name, std::make_shared<RoundedWeights>(rounder), 0, DType::i32, {dense.outputs, dense.inputs / kWordNibbles}};
  matrix->scales = {name, grids, 0, DType::bf16, {dense.outputs, groups}};
  matrix->zeros = {name, grids, grids->scale_bytes(), DType::i32, {dense.outputs / kWordNibbles, groups}};
  return matrix;
}

}  // namespace tailrace

#include "models/vision/head_padding.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

constexpr int kHeadMultiple = 16;

/// Serves a tensor with `gap` zeros after every `run` elements.
class GappedSource final : public ByteSource {
 public:
  GappedSource(StoredTensor stored, std::uint64_t run, std::uint64_t gap)
      : stored_(std::move(stored)),
        run_bytes_(run * size_of(stored_.type)),
        period_((run + gap) * size_of(stored_.type)) {}

  const std::string& name() const override { return stored_.source->name(); }
  std::uint64_t size() const override { return stored_.bytes() / run_bytes_ * period_; }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    const std::uint64_t end = offset + destination.size();
    // One read, since a run may be a few dozen bytes.
    std::vector<std::byte> dense(stored_before(end) - stored_before(offset));
    stored_.source->read(stored_.offset + stored_before(offset), dense);
    std::ranges::fill(destination, std::byte{0});
    for (std::uint64_t place = offset, taken = 0; place < end;) {
      const std::uint64_t next = std::min(end, place - place % period_ + period_);
      const std::uint64_t count = stored_before(next) - stored_before(place);
      std::ranges::copy(std::span(dense).subspan(taken, count), destination.subspan(place - offset).begin());
      taken += count;
      place = next;
    }
  }

  std::span<const std::byte> map() const override {
    const std::lock_guard lock(copy_mutex_);
    if (copy_.empty()) {
      std::vector<std::byte> copy(size());
      read(0, copy);
      copy_ = std::move(copy);
    }
    return copy_;
  }

 private:
  /// How many of the bytes before `place` are not zeros of a gap.
  std::uint64_t stored_before(std::uint64_t place) const {
    return place / period_ * run_bytes_ + std::min(place % period_, run_bytes_);
  }

  StoredTensor stored_;
  std::uint64_t run_bytes_;
  std::uint64_t period_;
  mutable std::mutex copy_mutex_;
  mutable std::vector<std::byte> copy_;
};

/// Puts `gap` slices of zeros after every `run` along the axis.
void open_gaps(StoredTensor& tensor, std::size_t axis, int run, int gap) {
  const std::uint64_t slice = axis + 1 < tensor.shape.size() ? tensor.shape.back() : 1;
  tensor.source = std::make_shared<GappedSource>(tensor, run * slice, gap * slice);
  tensor.offset = 0;
  tensor.shape[axis] = tensor.shape[axis] / run * (run + gap);
}

/// Axis 0 is the outputs, and 1 the inputs. Each slice is a whole stored matrix.
void open_gaps(MatrixSource& source, std::size_t axis, int run, int gap) {
  for (MatrixSlice& slice : source.slices) {
    auto matrix = std::make_shared<StoredMatrix>(*slice.stored);
    open_gaps(matrix->weight, axis, run, gap);
    if (axis == 0 && matrix->bias) open_gaps(*matrix->bias, 0, run, gap);
    matrix->outputs = static_cast<int>(matrix->weight.shape[0]);
    matrix->inputs = static_cast<int>(matrix->weight.shape[1]);
    slice = {matrix, 0, matrix->outputs};
  }
}

}  // namespace

// RoPE treats each quarter of a head as one run of frequencies, so each gets its own zeros.
void pad_heads(TowerSpec& tower) {
  const int head_dim = tower.head_dim();
  const int padding = tower.head_padding = round_up(head_dim, kHeadMultiple) - head_dim;
  if (padding == 0) return;
  for (VisionBlockSpec& block : tower.blocks) {
    open_gaps(block.qkv, 0, head_dim / 4, padding / 4);
    open_gaps(block.attention_output, 1, head_dim / 4, padding / 4);
    for (std::optional<NormSpec>* norm : {&block.query_norm, &block.key_norm}) {
      if (norm->has_value()) open_gaps((*norm)->weight, 0, head_dim / 4, padding / 4);
    }
  }
}

}  // namespace tailrace

#include "device/page_copier.h"

#include <array>
#include <utility>

#include "ops/rig.h"

namespace tailrace::ops {
namespace {

/// A sequence of three full pages goes to the host, and comes back to other pages once its own are overwritten.
class RoundTrip {
 public:
  RoundTrip(Rig& rig, int cache_bits, int pages)
      : rig_(rig),
        device_(rig.device()),
        shape_{3, 4, 2, 128, DType::f16, {.cache_bits = cache_bits}},
        rope_(rig.upload_rope(RopePairing::half_split, shape_.head_dim)) {
    Needs needs = small_needs(kTokens, DType::f16);
    needs.attention = shape_;
    device_.reserve(needs);
    cache_ = device_.create_cache(shape_, pages);
    pinned_bytes_ = round_up(device_.page_bytes(shape_) * kBlocks, PageCopier::kPinAlignment);
    copier_ = device_.create_page_copier(pinned_bytes_);
    layout_ = copier_->layout_of(*cache_);
  }

  void check(bool pins) {
    const int last = cache_->pages() - 1;
    const std::vector<std::int32_t> own{1, 2, last, 0};
    const std::vector<std::int32_t> other{4, 5, 3, 0};
    if (pins) copier_->pin({copier_->host_memory(), pinned_bytes_});
    attend(other, kTokens, kTokens, 1);
    // Nothing waits for this prompt before the store begins.
    attend(own, kTokens, kTokens, 2);
    const auto store = copier_->store({run_of(1, 0, 2), run_of(last, 2, 1)});
    const Table expected = rig_.read(attend(own, 1, kTokens + 1, 3));
    const std::vector<std::byte> expected_bytes = bytes_of(own);
    ASSERT_NE(bytes_of(other), expected_bytes);
    store->wait();
    ASSERT_EQ(store->poll(), Transfer::State::done);

    attend(own, kTokens, kTokens, 4);
    attend(other, kTokens, kTokens, 5);
    const auto load = copier_->load({reversed(run_of(4, 0, 2)), reversed(run_of(3, 2, 1))});
    load->wait();
    ASSERT_EQ(load->poll(), Transfer::State::done);
    EXPECT_TRUE(bytes_of(other) == expected_bytes);
    EXPECT_EQ(rig_.read(attend(other, 1, kTokens + 1, 3)).values, expected.values);
  }

 private:
  static constexpr int kBlocks = 3;
  static constexpr int kTokens = kBlocks * kPageTokens;

  /// Returns the last layer's output.
  Tensor attend(const std::vector<std::int32_t>& pages, int rows, int length, unsigned seed) {
    HostBatch host;
    host.add(rows, length, pages, length - rows);
    const Batch batch = batches_.emplace_back(rig_.upload(host)).batch;
    const DType type = device_.activation_type(shape_.compute_type);
    const Tensor output = rig_.output(rows, shape_.output_width(), type);
    Random random(seed);
    const std::size_t first = tensors_.size();
    for (int layer = 0; layer < shape_.layers; ++layer) {
      tensors_.push_back(rig_.input(random.table(rows, shape_.qkv_width(), 1), type));
    }
    device_.plan_attention(batch, *cache_, rope_.rope, std::array{0});
    for (int layer = 0; layer < shape_.layers; ++layer) {
      device_.attend_paged(tensors_[first + layer].rows, batch, *cache_, {.layer = layer}, rope_.rope, output.rows);
    }
    return tensors_.emplace_back(output);
  }

  PitchedCopy run_of(int page, int host_page, int pages) const {
    const std::size_t part = layout_.part_bytes;
    return {copier_->host_memory() + host_page * part,
            kBlocks * part,
            layout_.memory + page * part,
            layout_.pitch,
            pages * part,
            layout_.parts};
  }

  static PitchedCopy reversed(const PitchedCopy& copy) {
    return {const_cast<std::byte*>(copy.from), copy.from_pitch, copy.to, copy.to_pitch, copy.width, copy.height};
  }

  std::vector<std::byte> bytes_of(const std::vector<std::int32_t>& pages) {
    std::vector<std::byte> bytes(kBlocks * layout_.page_bytes());
    std::byte* next = bytes.data();
    for (int block = 0; block < kBlocks; ++block) {
      for (int part = 0; part < layout_.parts; ++part, next += layout_.part_bytes) {
        const std::byte* start = layout_.memory + part * layout_.pitch + pages[block] * layout_.part_bytes;
        device_.download(next, start, layout_.part_bytes);
      }
    }
    const auto fence = device_.create_fence();
    fence->record();
    fence->wait();
    return bytes;
  }

  Rig& rig_;
  Device& device_;
  AttentionShape shape_;
  DeviceRope rope_;
  std::vector<DeviceBatch> batches_;
  std::vector<Tensor> tensors_;
  std::unique_ptr<KvCache> cache_;
  std::size_t pinned_bytes_ = 0;
  std::unique_ptr<PageCopier> copier_;
  PoolLayout layout_;
};

TAILRACE_OP_SUITE(PageCopies);

TEST_P(PageCopies, APageThatWentToTheHostAndBackHasTheSameBits) {
  for (const int cache_bits : {16, 8, 4}) {
    SCOPED_TRACE(cache_bits);
    RoundTrip(rig(), cache_bits, 8).check(true);
  }
}

TEST_P(PageCopies, WorkWithMemoryThatCouldNotBePinned) { RoundTrip(rig(), 16, 8).check(false); }

TEST_P(PageCopies, WorkWhereLayersLieOverTwoGigabytesApart) {
  if (!GetParam().cuda || rig().device().free_bytes() < std::size_t{10} << 30U) GTEST_SKIP() << "Needs a large GPU.";
  RoundTrip(rig(), 16, 33000).check(true);
}

}  // namespace
}  // namespace tailrace::ops

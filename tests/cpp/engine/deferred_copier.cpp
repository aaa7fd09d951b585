#include "engine/deferred_copier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace tailrace {
namespace {

struct DeferredCopies {
  std::shared_ptr<DeferredCopies> earlier_store;
  std::function<Transfer::State()> make;
  Transfer::State state = Transfer::State::under_way;

  void run() {
    if (state != Transfer::State::under_way) return;
    if (earlier_store) std::exchange(earlier_store, nullptr)->run();
    state = make();
  }
};

class DeferredTransfer final : public Transfer {
 public:
  explicit DeferredTransfer(std::shared_ptr<DeferredCopies> copies) : copies_(std::move(copies)) {}

  State poll() override {
    constexpr int kPollsInVain = 3;
    if (++polls_ > kPollsInVain) wait();
    return copies_->state;
  }
  void wait() override { copies_->run(); }

 private:
  std::shared_ptr<DeferredCopies> copies_;
  int polls_ = 0;
};

class DeferredCopier final : public PageCopier {
 public:
  DeferredCopier(std::unique_ptr<PageCopier> cpu, Pace ops_pace, DeviceProbe& probe, MarkOps mark_ops)
      : cpu_(std::move(cpu)), ops_pace_(ops_pace), probe_(probe), mark_ops_(std::move(mark_ops)) {}

  PoolLayout layout_of(const KvCache& cache) const override { return cpu_->layout_of(cache); }
  std::byte* host_memory() const override { return cpu_->host_memory(); }
  void pin(std::span<std::byte> range) override {
    std::memset(range.data(), kRubbish, range.size());
    pinned_.push_back(range);
  }

  std::unique_ptr<Transfer> store(std::vector<PitchedCopy> copies) override {
    for (const PitchedCopy& copy : copies) check_pinned(copy.to, copy.to_pitch * (copy.height - 1) + copy.width);
    last_store_ = start(std::move(copies));
    return std::make_unique<DeferredTransfer>(last_store_);
  }
  std::unique_ptr<Transfer> load(std::vector<PitchedCopy> copies) override {
    for (const PitchedCopy& copy : copies) check_pinned(copy.from, copy.from_pitch * (copy.height - 1) + copy.width);
    return std::make_unique<DeferredTransfer>(start(std::move(copies)));
  }

 private:
  static constexpr int kRubbish = 0x7f;

  void check_pinned(const std::byte* start, std::size_t bytes) const {
    const auto holds = [&](std::span<std::byte> range) {
      return start >= range.data() && start + bytes <= range.data() + range.size();
    };
    if (std::ranges::none_of(pinned_, holds)) throw DeviceError("A copy is not within one pinned range.");
  }

  std::shared_ptr<DeferredCopies> start(std::vector<PitchedCopy> copies) {
    const bool fails = probe_.failing_transfers > 0 && ++transfers_ % probe_.failing_transfers == 0;
    auto deferred = std::make_shared<DeferredCopies>();
    deferred->earlier_store = last_store_;
    deferred->make = [this, fails, run_ops = mark_ops_(), copies = std::move(copies)] {
      run_ops();
      if (!fails) return cpu_->store(copies)->poll();
      for (const PitchedCopy& copy : copies) std::memset(copy.to, kRubbish, copy.width);
      return Transfer::State::failed;
    };
    if (ops_pace_ == Pace::latest) deferred->run();
    return deferred;
  }

  std::unique_ptr<PageCopier> cpu_;
  Pace ops_pace_;
  DeviceProbe& probe_;
  MarkOps mark_ops_;
  std::vector<std::span<std::byte>> pinned_;
  std::shared_ptr<DeferredCopies> last_store_;
  int transfers_ = 0;
};

}  // namespace

std::unique_ptr<PageCopier> create_deferred_copier(std::unique_ptr<PageCopier> cpu, Pace ops_pace, DeviceProbe& probe,
                                                   MarkOps mark_ops) {
  return std::make_unique<DeferredCopier>(std::move(cpu), ops_pace, probe, std::move(mark_ops));
}

}  // namespace tailrace

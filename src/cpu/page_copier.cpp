#include "cpu/page_copier.h"

#include <algorithm>

#include "cpu/kv_cache.h"
#include "cpu/memory.h"

namespace tailrace::cpu {
namespace {

class DoneTransfer final : public Transfer {
 public:
  State poll() override { return State::done; }
  void wait() override {}
};

class HostPageCopier final : public PageCopier {
 public:
  explicit HostPageCopier(std::size_t host_bytes) : memory_(allocate_pages(host_bytes)) {}

  PoolLayout layout_of(const KvCache& cache) const override {
    const auto& pool = static_cast<const PagePool&>(cache);
    return {pool.head(0, 0, 0), static_cast<std::size_t>(pool.head(1, 0, 0) - pool.head(0, 0, 0))};
  }
  std::byte* host_memory() const override { return memory_.get(); }
  void pin(std::span<std::byte> /*range*/) override {}

  std::unique_ptr<Transfer> store(std::vector<PitchedCopy> copies) override { return run(copies); }
  std::unique_ptr<Transfer> load(std::vector<PitchedCopy> copies) override { return run(copies); }

 private:
  static std::unique_ptr<Transfer> run(std::span<const PitchedCopy> copies) {
    for (const PitchedCopy& copy : copies) {
      for (int row = 0; row < copy.height; ++row) {
        std::copy_n(copy.from + row * copy.from_pitch, copy.width, copy.to + row * copy.to_pitch);
      }
    }
    return std::make_unique<DoneTransfer>();
  }

  Buffer memory_;
};

}  // namespace

std::unique_ptr<PageCopier> create_page_copier(std::size_t host_bytes) {
  return std::make_unique<HostPageCopier>(host_bytes);
}

}  // namespace tailrace::cpu

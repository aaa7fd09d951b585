#include "checkpoint/converted_source.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace tailrace {
namespace {

class ConvertedSource final : public ByteSource {
 public:
  ConvertedSource(StoredTensor stored, Conversion conversion, std::string label)
      : stored_(std::move(stored)), conversion_(std::move(conversion)), label_(std::move(label)) {}

  const std::string& name() const override { return stored_.source->name(); }
  std::uint64_t size() const override { return stored_.elements() * kWordBytes; }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    const std::uint64_t skipped = offset % kWordBytes;
    std::vector<std::uint32_t> words((skipped + destination.size() + kWordBytes - 1) / kWordBytes);
    std::vector<std::byte> elements(words.size() * size_of(stored_.type));
    stored_.source->read(stored_.offset + offset / kWordBytes * size_of(stored_.type), elements);
    for (std::size_t index = 0; index < words.size(); ++index) {
      words[index] = conversion_(elements.data(), stored_.type, index);
    }
    std::ranges::copy(std::as_bytes(std::span(words)).subspan(skipped, destination.size()), destination.begin());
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

  std::string identity() const override {
    const std::string file = stored_.source->identity();
    return file.empty() ? file : concat(label_, " at ", stored_.offset, " of ", file);
  }

 private:
  static constexpr std::uint64_t kWordBytes = sizeof(std::uint32_t);

  StoredTensor stored_;
  Conversion conversion_;
  std::string label_;
  mutable std::mutex copy_mutex_;
  mutable std::vector<std::byte> copy_;
};

}  // namespace

StoredTensor converted(const StoredTensor& stored, DType type, Conversion conversion, std::string label) {
  return {stored.name, std::make_shared<ConvertedSource>(stored, std::move(conversion), std::move(label)), 0, type,
          stored.shape};
}

}  // namespace tailrace

#include "checkpoint/strided_source.h"

#include <algorithm>
#include <cstring>

namespace tailrace {
namespace {

template <std::size_t Size>
void gather(const std::byte* first, std::uint64_t stride, std::uint64_t count, std::byte* destination) {
  for (std::uint64_t i = 0; i < count; ++i) std::memcpy(destination + i * Size, first + i * stride * Size, Size);
}

}  // namespace

std::uint64_t StridedSource::stored_index(std::uint64_t element) const {
  std::uint64_t index = 0;
  for (std::size_t axis = strides_.size(); axis-- > 0; element /= stored_.shape[axis]) {
    index += element % stored_.shape[axis] * strides_[axis];
  }
  return index;
}

void StridedSource::read(std::uint64_t offset, std::span<std::byte> destination) const {
  check_range(offset, destination.size());
  const std::byte* elements = stored_.source->map().data() + stored_.offset;
  const std::uint64_t size = size_of(stored_.type);
  const std::uint64_t width = stored_.shape.back();
  while (!destination.empty()) {
    const std::byte* first = elements + stored_index(offset / size) * size;
    const std::uint64_t whole = std::min(destination.size() / size, width - offset / size % width);
    std::uint64_t bytes = whole * size;
    if (offset % size != 0 || whole == 0) {
      bytes = std::min<std::uint64_t>(destination.size(), size - offset % size);
      std::memcpy(destination.data(), first + offset % size, bytes);
    } else {
      (size == 1 ? gather<1> : size == 2 ? gather<2> : gather<4>)(first, strides_.back(), whole, destination.data());
    }
    offset += bytes;
    destination = destination.subspan(bytes);
  }
}

std::span<const std::byte> StridedSource::map() const {
  const std::lock_guard lock(copy_mutex_);
  if (copy_.empty()) {
    std::vector<std::byte> copy(size());
    read(0, copy);
    copy_ = std::move(copy);
  }
  return copy_;
}

}  // namespace tailrace

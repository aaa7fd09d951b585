#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/byte_source.h"
#include "base/dtype.h"
#include "base/error.h"

namespace tailrace {

using Shape = std::vector<std::int64_t>;

/// Where a contiguous row-major tensor lies. Its bytes have not been read, and need not be aligned.
struct StoredTensor {
  std::string name;
  std::shared_ptr<const ByteSource> source;
  std::uint64_t offset = 0;
  DType type = DType::f32;
  Shape shape;

  std::uint64_t elements() const {
    std::uint64_t count = 1;
    for (const std::int64_t extent : shape) count *= static_cast<std::uint64_t>(extent);
    return count;
  }

  std::uint64_t bytes() const { return elements() * size_of(type); }
};

/// Names the tensor and its file. `complaint` has no full stop.
inline CheckpointError tensor_error(const StoredTensor& tensor, const std::string& complaint) {
  return CheckpointError(concat(tensor.source->name(), ": tensor `", tensor.name, "` ", complaint, "."));
}

}  // namespace tailrace

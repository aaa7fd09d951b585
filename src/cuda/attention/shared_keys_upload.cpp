#include "cuda/attention/shared_keys_upload.h"

#include <algorithm>

namespace tailrace::cuda {

void SharedKeysUpload::use_scratch(const AttentionPlan& scratch) {
  scratch_ = scratch;
  const std::size_t bytes = scratch.shared_room.bytes();
  for (Staging& staging : stagings_) staging = {bytes > 0 ? allocate_pinned(bytes) : nullptr, nullptr};
}

int SharedKeysUpload::plan(const Batch& batch, const AttentionShape& shape, std::span<const PagedLayer> layers) {
  const SharedKeys keys = find_shared_keys(queue_.limits(), shape, scratch_.shared_room, batch, layers);
  if (keys.tiles.empty()) return 0;
  Staging& staging = stagings_.at(uploads_++ % stagings_.size());
  if (staging.copied) {
    staging.copied->wait();
  } else {
    staging.copied = queue_.create_fence();
  }
  std::byte* end = staging.memory.get();
  for (const auto part : {std::as_bytes(std::span(keys.tiles)), std::as_bytes(std::span(keys.starts)),
                          std::as_bytes(std::span(keys.readers))}) {
    end = std::ranges::copy(part, end).out;
  }
  queue_.copy(scratch_.shared_tiles, staging.memory.get(), end - staging.memory.get());
  staging.copied->record();
  return static_cast<int>(keys.tiles.size());
}

}  // namespace tailrace::cuda

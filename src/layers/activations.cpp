#include "layers/activations.h"

#include "base/arithmetic.h"
#include "base/error.h"

namespace tailrace {
namespace {

/// Each activation starts where an allocation of its own would on a card.
std::size_t padded_bytes(const Rows& rows) { return round_up(rows.bytes(), 256); }

}  // namespace

std::size_t bytes_together(std::span<Rows* const> all) {
  std::size_t bytes = 0;
  for (const Rows* rows : all) bytes += padded_bytes(*rows);
  return bytes;
}

Buffer allocate_together(Device& device, std::span<Rows* const> all) {
  Buffer memory = device.allocate(bytes_together(all));
  std::byte* next = memory.get();
  for (Rows* rows : all) {
    rows->data = next;
    next += padded_bytes(*rows);
  }
  return memory;
}

Rows view(const Rows& buffer, int count, int width) {
  const Rows rows{buffer.data, buffer.type, count, width};
  if (rows.bytes() > buffer.bytes()) {
    throw InvalidArgumentError(concat("A layer was given ", count, " rows of ", width, " but has room for ",
                                      buffer.count, " of ", buffer.width, "."));
  }
  return rows;
}

}  // namespace tailrace

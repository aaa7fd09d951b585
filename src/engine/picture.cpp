#include "engine/picture.h"

#include <random>

#include "base/error.h"
#include "engine/prefix_index.h"
#include "engine/sip_hash.h"

namespace tailrace {
namespace {

Bits128 random_key() {
  std::random_device entropy;
  std::uniform_int_distribution<std::uint64_t> draw;
  return {draw(entropy), draw(entropy)};
}

}  // namespace

Picture::Picture(std::span<const std::uint8_t> pixels, int width, int height)
    : width_(width), height_(height), pixels_(pixels.begin(), pixels.end()) {
  if (width < 1 || height < 1 || pixels.size() != std::size_t{3} * width * height) {
    throw InvalidArgumentError(concat("A picture of ", width, " x ", height, " pixels has ", pixels.size(),
                                      " bytes. Give it at least one pixel, and 3 bytes for each."));
  }
  static const Bits128 kKey = random_key();
  append_bytes(fingerprint_, sip_hash(kKey, pixels_));
  append_bytes(fingerprint_, width);
}

}  // namespace tailrace

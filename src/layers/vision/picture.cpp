#include "layers/vision/picture.h"

#include "base/error.h"
#include "base/sip_hash.h"
#include "base/text.h"

namespace tailrace {

Picture::Picture(std::span<const std::uint8_t> pixels, int width, int height)
    : width_(width), height_(height), pixels_(pixels.begin(), pixels.end()) {
  if (width < 1 || height < 1 || pixels.size() != std::size_t{3} * width * height) {
    throw InvalidArgumentError(concat("A picture of ", width, " x ", height, " pixels has ", pixels.size(),
                                      " bytes. Give it at least one pixel, and 3 bytes for each."));
  }
  append_bytes(fingerprint_, secret_hash(pixels_));
  append_bytes(fingerprint_, width);
}

}  // namespace tailrace

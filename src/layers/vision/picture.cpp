#include "layers/vision/picture.h"

#include "base/error.h"
#include "base/sip_hash.h"
#include "base/text.h"

namespace tailrace {

Picture::Picture(std::span<const std::uint8_t> pixels, int width, int height, int frames, std::optional<int> tick)
    : width_(width), height_(height), frames_(frames), tick_(tick), pixels_(pixels.begin(), pixels.end()) {
  if (width < 1 || height < 1 || frames < 1 || pixels.size() != std::size_t{3} * width * height * frames) {
    throw InvalidArgumentError(concat("A picture of ", width, " x ", height, " pixels has ", pixels.size(),
                                      " bytes. Give it at least one pixel, and 3 bytes for each."));
  }
  append_bytes(fingerprint_, secret_hash(pixels_));
  append_bytes(fingerprint_, width);
  append_bytes(fingerprint_, frames);
}

}  // namespace tailrace

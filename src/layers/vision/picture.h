#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace tailrace {

/// 8-bit RGB pixels, [height, width, 3], that never change.
class Picture {
 public:
  /// Copies and hashes the pixels. Throws InvalidArgumentError if the sizes disagree or are 0.
  Picture(std::span<const std::uint8_t> pixels, int width, int height);

  int width() const { return width_; }
  int height() const { return height_; }
  std::span<const std::uint8_t> pixels() const { return pixels_; }
  /// Of one length for all pictures, and equal only for equal ones: no caller can forge a collision, since the hash's
  /// key is the process's secret.
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  int width_;
  int height_;
  std::vector<std::uint8_t> pixels_;
  std::string fingerprint_;
};

}  // namespace tailrace

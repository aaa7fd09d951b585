#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tailrace {

/// 8-bit RGB pixels, [frames, height, width, 3], that never change: an image, or one temporal patch of a video.
class Picture {
 public:
  /// Copies and hashes the pixels. Throws InvalidArgumentError if the sizes disagree or are 0.
  Picture(std::span<const std::uint8_t> pixels, int width, int height, int frames = 1, std::optional<int> tick = {});

  int width() const { return width_; }
  int height() const { return height_; }
  int frames() const { return frames_; }
  /// Set if it continues the picture before it on M-RoPE's time axis: its distance there from the video's first.
  std::optional<int> tick() const { return tick_; }
  std::span<const std::uint8_t> pixels() const { return pixels_; }
  /// Of one length for all pictures, and equal only for equal pixels: no caller can forge a collision, since the hash's
  /// key is the process's secret.
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  int width_;
  int height_;
  int frames_;
  std::optional<int> tick_;
  std::vector<std::uint8_t> pixels_;
  std::string fingerprint_;
};

}  // namespace tailrace

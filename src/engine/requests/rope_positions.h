#pragma once

#include <optional>
#include <span>
#include <vector>

#include "device/batch.h"
#include "engine/requests/request.h"
#include "layers/vision/image_layout.h"

namespace tailrace {

/// Where RoPE sees each token of a sequence. Under M-RoPE a picture's tokens share one position and add their line and
/// column to it, and what follows resumes beyond its longer side. A picture with a tick has the position of the one
/// before it, and adds the tick on the time axis alone. All that follows from the tokens before, so chunks, cached
/// pages and a second computation agree.
class RopePositions {
 public:
  RopePositions() = default;
  /// The images have been validated.
  RopePositions(std::span<const ImageSpan> images, const ImageLayout& layout);

  /// `row.position` comes in as the token's index.
  void place(BatchRow& row) const {
    if (!pictures_.empty()) place_among_pictures(row);
  }

 private:
  struct Placed {
    int first_token = 0;
    int position = 0;
    TileGrid grid;
    std::optional<int> tick;

    /// The position of a token after this picture and ahead of the next.
    int position_after(int token) const;
  };

  void place_among_pictures(BatchRow& row) const;

  /// In order. Empty without M-RoPE.
  std::vector<Placed> pictures_;
};

}  // namespace tailrace

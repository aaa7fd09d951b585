#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "base/arithmetic.h"
#include "device/device.h"

namespace tailrace {

struct GridPlace {
  int x = 0;
  int y = 0;
};

/// Windows of one size, whose features follow one another. All figures count features.
struct WindowRun {
  int first = 0;
  GridPlace corner;
  int width = 0;
  int height = 0;
  /// Windows side by side, and in all.
  int across = 0;
  int windows = 0;
};

/// The order of a picture's rows in a tower that takes it whole. A feature is a square of patches, a row for each.
///
/// A window's rows are adjacent, and so are windows of one size: the whole ones, those that the right edge cuts, those
/// that the bottom edge cuts, and the corner. Windows, their features and a feature's patches go line by line.
struct PatchGrid {
  static constexpr int kRuns = 4;

  /// In features.
  int columns = 0;
  int rows = 0;
  /// Features a side of a window; 0 makes the picture one window.
  int window = 0;
  /// Patches a side of a feature.
  int merge = 1;

  TAILRACE_HOST_DEVICE int features() const { return columns * rows; }
  TAILRACE_HOST_DEVICE int feature_patches() const { return merge * merge; }
  TAILRACE_HOST_DEVICE int patches() const { return features() * feature_patches(); }

  /// It may have no windows.
  TAILRACE_HOST_DEVICE WindowRun run(int index) const {
    const int side = window > 0 ? window : columns + rows;
    const Band horizontal(columns, side, index % 2 == 1);
    const Band vertical(rows, side, index / 2 == 1);
    return {vertical.start * columns + horizontal.start * vertical.size * vertical.windows,
            {horizontal.start, vertical.start},
            horizontal.size,
            vertical.size,
            horizontal.windows,
            horizontal.windows * vertical.windows};
  }

  /// Each window's rows, or all the rows as one span.
  Spans spans(bool windowed) const {
    if (!windowed) return {{{0, patches(), 1}}};
    Spans all;
    for (int index = 0; index < kRuns; ++index) {
      const WindowRun own = run(index);
      all.at(index) = {own.first * feature_patches(), own.width * own.height * feature_patches(), own.windows};
    }
    return all;
  }

  TAILRACE_HOST_DEVICE GridPlace feature_place(int feature) const {
    const int left_run = feature < run(2).first ? 0 : 2;
    const WindowRun own = run(feature < run(left_run + 1).first ? left_run : left_run + 1);
    const int in_run = (feature - own.first) / (own.width * own.height);
    const int in_window = (feature - own.first) % (own.width * own.height);
    return {own.corner.x + in_run % own.across * own.width + in_window % own.width,
            own.corner.y + in_run / own.across * own.height + in_window / own.width};
  }

  /// In patches.
  TAILRACE_HOST_DEVICE GridPlace patch_place(int row) const {
    const GridPlace feature = feature_place(row / feature_patches());
    return {feature.x * merge + row % merge, feature.y * merge + row / merge % merge};
  }

 private:
  /// Along one axis: the whole windows, or what is left beyond them.
  struct Band {
    int start;
    int size;
    int windows;

    TAILRACE_HOST_DEVICE Band(int length, int side, bool rest)
        : start(rest ? length - length % side : 0),
          size(rest ? length % side : side),
          windows(rest ? (size > 0 ? 1 : 0) : length / side) {}
  };
};

/// A patch's row is its values (pixel / 255 - mean) / deviation as [channel, frame, y, x].
struct PatchFormat {
  int patch_size = 0;
  int frames = 1;
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{};
  /// The pixels hold every frame, one after another. Otherwise they hold one, which stands for all.
  bool moving = false;
};

/// Pair i of a head is dimensions i and i + 2q, where q is a quarter of its size. For i below q it rotates by
/// y * base^(-i / q), and pair q + i likewise by x.
struct GridRope {
  PatchGrid grid;
  int heads = 0;
  float base = 0;
  /// A factor on the queries and on the keys.
  float amplitude = 1;
  /// The two axes change places.
  bool x_first = false;
  /// A factor on the second axis's frequencies.
  float second_factor = 1;

  /// What multiplies the pair's power of the base.
  TAILRACE_HOST_DEVICE float turns(GridPlace place, bool is_second) const {
    return static_cast<float>(is_second == x_first ? place.y : place.x) * (is_second ? second_factor : 1);
  }
};

/// Two vectors of one value each, which may be infinite.
struct Bounds {
  std::shared_ptr<const Vector> least;
  std::shared_ptr<const Vector> most;
};

/// A mean of rows becomes (mean * factor - shift) * scale.
struct PatchPooling {
  float factor = 1;
  /// Both or neither.
  std::shared_ptr<const Vector> shift = nullptr;
  std::shared_ptr<const Vector> scale = nullptr;
};

/// The two entries of a table that a place lies between, when the table is stretched so that the ends of both meet.
struct TableBlend {
  int low;
  int high;
  /// The share of `high`.
  float weight;

  TAILRACE_HOST_DEVICE TableBlend(int place, int places, int entries) {
    const int steps = places > 1 ? places - 1 : 1;
    low = place * (entries - 1) / steps;
    high = low + 1 < entries ? low + 1 : low;
    weight = static_cast<float>(place * (entries - 1) % steps) / static_cast<float>(steps);
  }

  TAILRACE_HOST_DEVICE float mix(float at_low, float at_high) const { return at_low + weight * (at_high - at_low); }
};

/// The ops that only some towers need, above all those that take pictures of any size. They follow the rules of
/// `Device`'s.
class GridOps {
 public:
  virtual ~GridOps() = default;

  /// Writes the picture's rows from `first_row` on to `patches`, which are f32 or have the activation type, and have
  /// any spare columns. `pixels` is device memory, [frames or 1, height, width, 3].
  virtual void cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format, int first_row,
                           const Rows& patches) = 0;

  /// Rotates the queries and keys of one picture in place. The rows are as `Device::attend_spans` takes them.
  virtual void apply_rope(const Rows& qkv, const GridRope& rope) = 0;

  /// Adds a learned position to each of the f32 `rows`, which are the picture's from `first_row` on. `table` is
  /// [side, side, rows.width], and is resized bilinearly to the picture's patches, with the corners aligned.
  virtual void add_positions(const Vector& table, int side, const PatchGrid& grid, int first_row, const Rows& rows) = 0;

  /// The same for a `table` of [2, entries, rows.width]: a row gains its column's entry of the first list, and its
  /// line's of the second.
  virtual void add_axis_positions(const Vector& table, int entries, const PatchGrid& grid, int first_row,
                                  const Rows& rows) = 0;

  /// Applies an RMSNorm in place to each head of rows that are as `Device::attend_spans` takes them. The values' has no
  /// weight. A mean counts only `dimensions`, since a head's others are zeros.
  virtual void normalize_heads(const Rows& qkv, int heads, int dimensions, const Norm& queries, const Norm& keys) = 0;

  /// Writes `input`, clamped, to the columns of `output` from `first_column` on. Both are f32 or both have the
  /// activation type, and they may be the same rows. The widths and the column are multiples of 4.
  virtual void clamp(const Rows& input, const Bounds& bounds, const Rows& output, int first_column) = 0;

  /// Multiplies `rows` by the GELU, of either kind, of `gates`. Both have the activation type and one width, as above.
  virtual void apply_gates(const Rows& gates, Activation activation, const Rows& rows) = 0;

  /// Each row of `output` pools an equal run of adjacent rows of `input`. Both are f32.
  virtual void pool(const Rows& input, const PatchPooling& pooling, const Rows& output) = 0;

  /// For DeepStack. A row of `residual` whose `embedding_row` is `first_row` + i, for i from 0 up, gains row i of
  /// `features`. Both are f32, and `rows` is device memory.
  virtual void add_features(const BatchRow* rows, int first_row, const Rows& features, const Rows& residual) = 0;
};

}  // namespace tailrace

#include "cpu/grid_ops.h"

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cpu/memory.h"
#include "cpu/patches.h"
#include "cpu/weights.h"

namespace tailrace::cpu {

void HostGridOps::cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format,
                              int first_row, const Rows& patches) {
  const std::size_t side = format.patch_size;
  const std::size_t line_bytes = kChannels * side * grid.merge * grid.columns;
  const std::size_t frame_bytes = format.moving ? line_bytes * side * grid.merge * grid.rows : 0;
  pool_.for_each(patches.count, [&](int row, int /*thread*/) {
    const GridPlace place = grid.patch_place(first_row + row);
    const std::uint8_t* corner = pixels + side * (place.y * line_bytes + std::size_t{kChannels} * place.x);
    float* value = row_of(patches, row);
    for (int plane = 0; plane < kChannels * format.frames; ++plane) {
      const int channel = plane / format.frames;
      const std::uint8_t* frame = corner + plane % format.frames * frame_bytes;
      for (std::size_t y = 0; y < side; ++y) {
        for (std::size_t x = 0; x < side; ++x) {
          const auto pixel = static_cast<float>(frame[y * line_bytes + x * kChannels + channel]);
          *value++ = (pixel / 255 - format.mean[channel]) / format.deviation[channel];
        }
      }
    }
  });
}

void HostGridOps::apply_rope(const Rows& qkv, const GridRope& rope) {
  const int head_dim = qkv.width / (3 * rope.heads);
  const int quarter = head_dim / 4;
  const int half = head_dim / 2;
  pool_.for_each(qkv.count, [&](int row, int /*thread*/) {
    const GridPlace place = rope.grid.patch_place(row);
    for (int pair = 0; pair < half; ++pair) {
      const float exponent = -static_cast<float>(pair % quarter) / static_cast<float>(quarter);
      const float angle = static_cast<float>(pair < quarter ? place.y : place.x) * std::pow(rope.base, exponent);
      const float cosine = rope.amplitude * std::cos(angle);
      const float sine = rope.amplitude * std::sin(angle);
      float* first = row_of(qkv, row) + pair;
      for (int head = 0; head < 2 * rope.heads; ++head, first += head_dim) {
        const float x = first[0];
        const float y = first[half];
        first[0] = x * cosine - y * sine;
        first[half] = y * cosine + x * sine;
      }
    }
  });
}

void HostGridOps::add_positions(const Vector& table, int side, const PatchGrid& grid, int first_row, const Rows& rows) {
  pool_.for_each(rows.count, [&](int row, int /*thread*/) {
    const GridPlace place = grid.patch_place(first_row + row);
    const TableBlend across(place.x, grid.columns * grid.merge, side);
    const TableBlend down(place.y, grid.rows * grid.merge, side);
    const auto line = [&](std::size_t y, int column) {
      const float* entries = values_of(table) + y * side * rows.width + column;
      const std::size_t width = rows.width;
      return across.mix(entries[across.low * width], entries[across.high * width]);
    };
    float* sums = row_of(rows, row);
    for (int column = 0; column < rows.width; ++column) {
      sums[column] += down.mix(line(down.low, column), line(down.high, column));
    }
  });
}

void HostGridOps::add_features(const BatchRow* rows, int first_row, const Rows& features, const Rows& residual) {
  pool_.for_each(residual.count, [&](int row, int /*thread*/) {
    if (rows[row].embedding_row < first_row) return;
    const float* feature = row_of(features, rows[row].embedding_row - first_row);
    float* sums = row_of(residual, row);
    for (int column = 0; column < residual.width; ++column) sums[column] += feature[column];
  });
}

}  // namespace tailrace::cpu

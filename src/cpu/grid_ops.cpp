#include "cpu/grid_ops.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numbers>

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
      const float angle = rope.turns(place, pair >= quarter) * std::pow(rope.base, exponent);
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

void HostGridOps::add_axis_positions(const Vector& table, int entries, const PatchGrid& grid, int first_row,
                                     const Rows& rows) {
  const std::size_t width = rows.width;
  pool_.for_each(rows.count, [&](int row, int /*thread*/) {
    const GridPlace place = grid.patch_place(first_row + row);
    const float* across = values_of(table) + place.x * width;
    const float* down = values_of(table) + (entries + place.y) * width;
    float* sums = row_of(rows, row);
    for (std::size_t column = 0; column < width; ++column) sums[column] += across[column] + down[column];
  });
}

void HostGridOps::normalize_heads(const Rows& qkv, int heads, int dimensions, const Norm& queries, const Norm& keys) {
  const int head_dim = qkv.width / (3 * heads);
  pool_.for_each(qkv.count, [&](int row, int /*thread*/) {
    float* values = row_of(qkv, row);
    for (int head = 0; head < 3 * heads; ++head, values += head_dim) {
      float squares = 0;
      for (int index = 0; index < head_dim; ++index) squares += values[index] * values[index];
      const float scale = 1 / std::sqrt(squares / static_cast<float>(dimensions) + queries.epsilon);
      for (int index = 0; index < head_dim; ++index) values[index] *= scale;
      if (head >= 2 * heads) continue;
      const float* weights = values_of(*(head < heads ? queries : keys).weight);
      for (int index = 0; index < head_dim; ++index) values[index] *= weights[index];
    }
  });
}

void HostGridOps::clamp(const Rows& input, const Bounds& bounds, const Rows& output, int first_column) {
  const float least = *values_of(*bounds.least);
  const float most = *values_of(*bounds.most);
  pool_.for_each(input.count, [&](int row, int /*thread*/) {
    const float* values = row_of(input, row);
    std::transform(values, values + input.width, row_of(output, row) + first_column,
                   [=](float value) { return std::min(std::max(value, least), most); });
  });
}

void HostGridOps::apply_gates(const Rows& gates, Activation activation, const Rows& rows) {
  pool_.for_each(rows.count, [&](int row, int /*thread*/) {
    const float* gate = row_of(gates, row);
    float* values = row_of(rows, row);
    for (int column = 0; column < rows.width; ++column) {
      const float x = gate[column];
      values[column] *= activation == Activation::gelu ? x / 2 * std::erfc(-x / std::numbers::sqrt2_v<float>)
                                                       : x / (1 + std::exp(-x * (1.59576912F + 0.0713548163F * x * x)));
    }
  });
}

void HostGridOps::pool(const Rows& input, const PatchPooling& pooling, const Rows& output) {
  pool_.for_each(output.count, [&](int row, int /*thread*/) {
    const int run = input.count / output.count;
    float* means = row_of(output, row);
    std::fill_n(means, output.width, 0.0F);
    for (int part = row * run; part < (row + 1) * run; ++part) {
      std::transform(means, means + output.width, row_of(input, part), means, std::plus());
    }
    for (int column = 0; column < output.width; ++column) {
      means[column] *= pooling.factor / static_cast<float>(run);
      if (!pooling.shift) continue;
      means[column] = (means[column] - values_of(*pooling.shift)[column]) * values_of(*pooling.scale)[column];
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

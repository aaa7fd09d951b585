#include "cpu/grid_ops.h"

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cpu/memory.h"
#include "cpu/patches.h"
#include "device/grid.h"

namespace tailrace::cpu {
namespace {

class HostGridOps final : public GridOps {
 public:
  HostGridOps(Device& device, ThreadPool& pool) : device_(device), pool_(pool) {}

  int input_width(int inputs) const override { return inputs; }

  void cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format, int first_row,
                   const Rows& patches) override {
    const std::size_t side = format.patch_size;
    const std::size_t line_bytes = kChannels * side * grid.merge * grid.columns;
    pool_.for_each(patches.count, [&](int row, int /*thread*/) {
      const GridPlace place = grid.patch_place(first_row + row);
      const std::uint8_t* corner = pixels + side * (place.y * line_bytes + std::size_t{kChannels} * place.x);
      float* value = row_of(patches, row);
      for (int plane = 0; plane < kChannels * format.frames; ++plane) {
        const int channel = plane / format.frames;
        for (std::size_t y = 0; y < side; ++y) {
          for (std::size_t x = 0; x < side; ++x) {
            const auto pixel = static_cast<float>(corner[y * line_bytes + x * kChannels + channel]);
            *value++ = (pixel / 255 - format.mean[channel]) / format.deviation[channel];
          }
        }
      }
    });
  }

  void attend(const Rows& qkv, const GridAttention& attention, const Rows& output) override {
    if (qkv.count == 0) return;
    const PatchGrid& grid = attention.grid;
    pool_.for_each(qkv.count, [&](int row, int /*thread*/) {
      turn(row_of(qkv, row), grid.patch_place(row), attention, output.width / attention.heads);
    });
    if (!attention.windowed) {
      device_.attend_tiles(qkv, qkv.count, attention.heads, output);
      return;
    }
    for (int index = 0; index < PatchGrid::kRuns; ++index) {
      const WindowRun run = grid.run(index);
      if (run.windows == 0) continue;
      const int first = run.first * grid.feature_patches();
      const int tokens = run.width * run.height * grid.feature_patches();
      const int rows = tokens * run.windows;
      device_.attend_tiles(qkv.slice(first, rows), tokens, attention.heads, output.slice(first, rows));
    }
  }

 private:
  static void turn(float* row, GridPlace place, const GridAttention& attention, int head_size) {
    const int quarter = head_size / 4;
    const int half = head_size / 2;
    for (int pair = 0; pair < half; ++pair) {
      const float exponent = -static_cast<float>(pair % quarter) / static_cast<float>(quarter);
      const float angle =
          static_cast<float>(pair < quarter ? place.y : place.x) * std::pow(attention.rope_base, exponent);
      const float cosine = std::cos(angle);
      const float sine = std::sin(angle);
      float* first = row + pair;
      for (int head = 0; head < 2 * attention.heads; ++head, first += head_size) {
        const float x = first[0];
        const float y = first[half];
        first[0] = x * cosine - y * sine;
        first[half] = y * cosine + x * sine;
      }
    }
  }

  Device& device_;
  ThreadPool& pool_;
};

}  // namespace

std::shared_ptr<GridOps> create_grid_ops(Device& device, ThreadPool& pool) {
  return std::make_shared<HostGridOps>(device, pool);
}

}  // namespace tailrace::cpu

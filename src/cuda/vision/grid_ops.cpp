#include "cuda/vision/grid_ops.h"

#include "cuda/shapes.h"
#include "cuda/vision/grid_kernels.h"

namespace tailrace::cuda {
namespace {

class CardGridOps final : public GridOps {
 public:
  explicit CardGridOps(CardQueue& queue) : queue_(queue) {}

  int input_width(int inputs) const override { return round_up(inputs, kInputMultiple); }

  void cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format, int first_row,
                   const Rows& patches) override {
    if (patches.count == 0) return;
    queue_.select();
    cut_grid_patches(queue_.launcher(), pixels, grid, format, first_row, patches);
  }

  void attend(const Rows& qkv, const GridAttention& attention, const Rows& output) override {
    if (qkv.count == 0) return;
    queue_.select();
    turn_grid_heads(queue_.launcher(), qkv, attention);
    attend_grid(queue_.launcher(), qkv, attention, output);
  }

 private:
  CardQueue& queue_;
};

}  // namespace

std::shared_ptr<GridOps> create_grid_ops(CardQueue& queue) { return std::make_shared<CardGridOps>(queue); }

}  // namespace tailrace::cuda

#include "layers/grid_tower.h"

#include <algorithm>

#include "layers/activations.h"
#include "layers/cut.h"

namespace tailrace {
namespace {

// Enough rows for a product to run at full speed.
constexpr int kCpuPartRows = 1024;
constexpr int kCardPartRows = 16384;

/// Repeats the first outputs of each slice, until it has `outputs`. The next matrix gives those no weight.
MatrixSource widened(const MatrixSource& source, int outputs) {
  MatrixSource wide = source;
  wide.slices.clear();
  for (const MatrixSlice& slice : source.slices) {
    for (int done = 0; done < outputs; done += slice.outputs) {
      wide.slices.push_back({slice.stored, slice.first_output, std::min(slice.outputs, outputs - done)});
    }
  }
  return wide;
}

}  // namespace

GridTower::GridTower(const VisionSpec& spec, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      ops_(placement.device().create_grid_ops()),
      shape_(spec.tower.shape),
      settings_(spec.tower.grid.value()),
      merge_(spec.projector.merge),
      activation_type_(placement.device().activation_type(spec.compute_type)),
      format_{shape_.patch_size, settings_.frames, spec.tower.mean, spec.tower.deviation},
      patch_width_(ops_->input_width(spec.tower.patch_projection.inputs())),
      mlp_width_(ops_->input_width(shape_.mlp_width)) {
  if (placement.rank() == 0) {
    patch_projection_ = loader.add_matrix(spec.tower.patch_projection, spec.compute_type);
    last_norm_ = add_norm(spec.projector.norm.value(), loader);
    hidden_ = loader.add_matrix(spec.projector.hidden, spec.compute_type);
    output_ = loader.add_matrix(spec.projector.output, spec.compute_type);
  }
  const Share own = share_of(static_cast<int>(spec.tower.blocks.size()), 1, placement.rank(), placement.ranks());
  for (int index = own.first; index < own.end(); ++index) {
    VisionBlockSpec block = spec.tower.blocks[index];
    block.up = widened(block.up, mlp_width_);
    blocks_.push_back({VisionBlock(spec, block, placement, loader), block.windowed});
  }
}

int GridTower::part_rows(int tiles) const {
  const int rows = placement_.device().is_asynchronous() ? kCardPartRows : kCpuPartRows;
  return std::min(tiles, ceil_div(rows, tokens())) * tokens();
}

Rows GridTower::part_of(const Rows& rows, int first) const {
  return first < rows.count ? rows.slice(first, std::min(part_rows_, rows.count - first)) : Rows{};
}

void GridTower::list_matrices(int tiles, std::vector<MatrixUse>& uses) const {
  const int rows = part_rows(tiles);
  for (const Block& block : blocks_) block.weights.list_matrices(rows, uses);
  if (!patch_projection_) return;
  uses.push_back({patch_projection_.get(), rows});
  for (const auto* matrix : {&hidden_, &output_}) uses.push_back({matrix->get(), rows / tokens()});
}

GridTower::Activations GridTower::unplaced_activations(int tiles) const {
  const int rows = tiles * tokens();
  return {.residual = {nullptr, DType::f32, rows, shape_.width},
          .qkv = {nullptr, activation_type_, rows, 3 * shape_.width},
          .attended = {nullptr, activation_type_, rows, shape_.width},
          .inner = {nullptr, activation_type_, part_rows(tiles), std::max(patch_width_, mlp_width_)}};
}

std::size_t GridTower::activation_bytes(int tiles) const { return bytes_together(unplaced_activations(tiles).all()); }

void GridTower::allocate(int tiles) {
  part_rows_ = part_rows(tiles);
  activations_ = unplaced_activations(tiles);
  memory_ = allocate_together(placement_.device(), activations_.all());
}

void GridTower::embed(const GridPicture& picture, const Rows& residual) const {
  for (int first = 0; first < residual.count; first += part_rows_) {
    const Rows part = part_of(residual, first);
    const Rows patches = view(activations_.inner, part.count, patch_width_);
    ops_->cut_patches(picture.pixels, patch_grid(picture.grid), format_, first, patches);
    placement_.device().linear(patches, *patch_projection_, part, {});
  }
}

void GridTower::run_blocks(const PatchGrid& grid, const Rows& residual) const {
  const Rows qkv = first_rows(activations_.qkv, residual.count);
  const Rows attended = first_rows(activations_.attended, residual.count);
  for (const auto& [block, windowed] : blocks_) {
    for (int first = 0; first < residual.count; first += part_rows_) {
      block.write_qkv(part_of(residual, first), part_of(qkv, first));
    }
    ops_->attend(qkv, {grid, shape_.heads, settings_.rope_base, windowed}, attended);
    for (int first = 0; first < residual.count; first += part_rows_) {
      const Rows part = part_of(residual, first);
      block.finish(part_of(attended, first), view(activations_.inner, part.count, mlp_width_), part);
    }
  }
}

// A feature's patches are adjacent rows, and attention's memory is free by now.
void GridTower::project(const Rows& residual, const Rows& features) const {
  Device& device = placement_.device();
  for (int first = 0; first < residual.count; first += part_rows_) {
    const Rows part = part_of(residual, first);
    const int count = part.count / tokens();
    const Rows hidden = view(activations_.qkv, count, hidden_->outputs());
    device.normalize(part, last_norm_, first_rows(activations_.attended, part.count));
    device.linear(view(activations_.attended, count, hidden_->inputs()), *hidden_, hidden,
                  {.activation = Activation::gelu});
    device.linear(hidden, *output_, features.slice(first / tokens(), count), {});
  }
}

void GridTower::encode(std::span<const GridPicture> pictures) {
  const auto count = static_cast<int>(pictures.size());
  std::vector<Rows> residuals;
  int rows = 0;
  int longest = 0;
  for (const GridPicture& picture : pictures) {
    const int own = patch_grid(picture.grid).patches();
    residuals.push_back(first_rows(activations_.residual, rows + own).slice(rows, own));
    rows += own;
    longest = std::max(longest, own);
  }
  const auto residual_of = [&](int picture) { return picture >= 0 && picture < count ? residuals[picture] : Rows{}; };

  const int rank = placement_.rank();
  const int ranks = placement_.ranks();
  // Rank 0 is at picture `lead`, and each other rank is one behind the one before it.
  for (int lead = 0; lead < count + ranks - 1; ++lead) {
    const Rows own = residual_of(lead - rank);
    if (own.count > 0) {
      if (rank == 0) embed(pictures[lead], own);
      run_blocks(patch_grid(pictures[lead - rank].grid), own);
    }
    const int arriving = lead - (rank + ranks - 1) % ranks;
    for (int first = 0; ranks > 1 && first < longest; first += part_rows_) {
      placement_.communicator().pass_on(part_of(own, first), part_of(residual_of(arriving), first));
    }
    if (rank == 0 && arriving >= 0) project(residuals[arriving], pictures[arriving].features);
  }
}

}  // namespace tailrace

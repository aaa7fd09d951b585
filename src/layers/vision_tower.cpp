#include "layers/vision_tower.h"

#include <algorithm>

#include "base/error.h"
#include "layers/activations.h"
#include "layers/cut.h"

namespace tailrace {
namespace {

/// More parts leave ranks less idle while the ring fills and drains; fewer make larger products.
constexpr int kPartsPerRank = 4;

std::shared_ptr<const Vector> add_if_stored(const std::optional<StoredTensor>& tensor, WeightLoader& loader) {
  return tensor ? loader.add_vector(*tensor) : nullptr;
}

/// A device runs the same head sizes in towers as in decoders, whose shapes it checks while pricing a page.
void check_head_size(const VisionSpec& spec, const Device& device) {
  const VisionShape& shape = spec.tower.shape;
  try {
    device.page_bytes({1, shape.heads, shape.heads, shape.width / shape.heads, spec.compute_type});
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat("The vision tower cannot run here: ", error.what()));
  }
}

}  // namespace

Norm add_norm(const NormSpec& spec, WeightLoader& loader) {
  return {loader.add_vector(spec.weight), spec.epsilon, add_if_stored(spec.bias, loader)};
}

VisionBlock::VisionBlock(const VisionSpec& vision, const VisionBlockSpec& spec, const Placement& placement,
                         WeightLoader& loader)
    : placement_(placement),
      heads_(vision.tower.shape.heads),
      activation_(vision.tower.activation),
      attention_norm_(add_norm(spec.attention_norm, loader)),
      qkv_(loader.add_matrix(spec.qkv, vision.compute_type)),
      query_norm_(spec.query_norm ? add_norm(*spec.query_norm, loader) : Norm{}),
      key_norm_(spec.key_norm ? add_norm(*spec.key_norm, loader) : Norm{}),
      attention_output_(loader.add_matrix(spec.attention_output, vision.compute_type)),
      attention_scale_(add_if_stored(spec.attention_scale, loader)),
      mlp_norm_(add_norm(spec.mlp_norm, loader)),
      up_(loader.add_matrix(spec.up, vision.compute_type)),
      down_(loader.add_matrix(spec.down, vision.compute_type)),
      mlp_scale_(add_if_stored(spec.mlp_scale, loader)) {}

void VisionBlock::add_to(const Rows& residual, int tokens, const Scratch& scratch) const {
  write_qkv(residual, scratch.qkv);
  placement_.device().attend_tiles(scratch.qkv, tokens, heads_, scratch.attended);
  finish(scratch.attended, scratch.hidden, residual);
}

void VisionBlock::write_qkv(const Rows& residual, const Rows& qkv) const {
  Device& device = placement_.device();
  device.linear(residual, *qkv_, qkv, {.norm = &attention_norm_});
  if (!query_norm_.weight) return;
  device.normalize_columns(qkv, 0, residual.width, query_norm_);
  device.normalize_columns(qkv, residual.width, residual.width, key_norm_);
}

void VisionBlock::finish(const Rows& attended, const Rows& hidden, const Rows& residual) const {
  placement_.add_product(attended, *attention_output_, residual, attention_scale_.get());
  placement_.device().linear(residual, *up_, hidden, {.norm = &mlp_norm_, .activation = activation_});
  placement_.add_product(hidden, *down_, residual, mlp_scale_.get());
}

void VisionBlock::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  for (const auto* matrix : {&qkv_, &attention_output_, &up_, &down_}) uses.push_back({matrix->get(), rows});
}

VisionTower::VisionTower(const VisionSpec& spec, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      shape_(spec.tower.shape),
      activation_type_(placement.device().activation_type(spec.compute_type)),
      tokens_(shape_.grid_side() * shape_.grid_side() + (spec.tower.class_token ? 1 : 0)) {
  const TowerSpec& tower = spec.tower;
  if (placement.rank() == 0) {
    embedding_ = {.tile_size = shape_.tile_size,
                  .patch_size = shape_.patch_size,
                  .mean = tower.mean,
                  .deviation = tower.deviation,
                  .projection = loader.add_matrix(tower.patch_projection, spec.compute_type),
                  .positions = loader.add_vector(tower.positions),
                  .class_token = add_if_stored(tower.class_token, loader)};
    if (tower.first_norm) first_norm_ = add_norm(*tower.first_norm, loader);
  }
  check_head_size(spec, placement.device());
  const Share own = share_of(static_cast<int>(tower.blocks.size()), 1, placement.rank(), placement.ranks());
  blocks_.reserve(own.count);
  for (int block = own.first; block < own.end(); ++block) {
    blocks_.emplace_back(spec, tower.blocks[block], placement, loader);
  }
}

int VisionTower::tiles_at_once(int tiles) const {
  return placement_.ranks() == 1 ? tiles : ceil_div(tiles, kPartsPerRank * placement_.ranks());
}

std::size_t VisionTower::passed_values(int tiles) const {
  return static_cast<std::size_t>(tiles_at_once(tiles)) * tokens_ * shape_.width;
}

void VisionTower::list_matrices(int tiles, std::vector<MatrixUse>& uses) const {
  const int rows = tiles_at_once(tiles) * tokens_;
  if (embedding_.projection) uses.push_back({embedding_.projection.get(), rows});
  for (const VisionBlock& block : blocks_) block.list_matrices(rows, uses);
}

VisionTower::Activations VisionTower::unplaced_activations(int tiles) const {
  const int rows = tiles_at_once(tiles) * tokens_;
  return {.residual = {nullptr, DType::f32, tiles * tokens_, shape_.width},
          .scratch = {.qkv = {nullptr, activation_type_, rows, 3 * shape_.width},
                      .attended = {nullptr, activation_type_, rows, shape_.width},
                      .hidden = {nullptr, activation_type_, rows, shape_.mlp_width}}};
}

std::size_t VisionTower::activation_bytes(int tiles) const { return bytes_together(unplaced_activations(tiles).all()); }

void VisionTower::allocate(int tiles) {
  activations_ = unplaced_activations(tiles);
  memory_ = allocate_together(placement_.device(), activations_.all());
}

void VisionTower::run_blocks(const ImageTile* tiles, const Rows& residual) const {
  if (embedding_.projection) placement_.device().embed_patches(embedding_, tiles, residual);
  if (first_norm_.weight) placement_.device().normalize(residual, first_norm_, residual);
  VisionBlock::Scratch scratch = activations_.scratch;
  for (Rows* rows : {&scratch.qkv, &scratch.attended, &scratch.hidden}) *rows = first_rows(*rows, residual.count);
  for (const VisionBlock& block : blocks_) block.add_to(residual, tokens_, scratch);
}

Rows VisionTower::forward(const ImageTile* tiles, int count) {
  const Rows residual = first_rows(activations_.residual, count * tokens_);
  const int rank = placement_.rank();
  const int ranks = placement_.ranks();
  const int part_tiles = tiles_at_once(count);
  const auto rows_from = [&](int tile) {
    if (tile < 0 || tile >= count) return Rows{};
    return residual.slice(tile * tokens_, std::min(part_tiles, count - tile) * tokens_);
  };
  // Rank 0 is at tile `lead`, and each other rank is one part behind the one before it.
  for (int lead = 0; lead < count + (ranks - 1) * part_tiles; lead += part_tiles) {
    const Rows own = rows_from(lead - rank * part_tiles);
    if (own.count > 0) run_blocks(rank == 0 ? tiles + lead : nullptr, own);
    if (ranks > 1) placement_.communicator().pass_on(own, rows_from(lead - (rank + ranks - 1) % ranks * part_tiles));
  }
  return residual;
}

}  // namespace tailrace

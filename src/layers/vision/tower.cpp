#include "layers/vision/tower.h"

#include <algorithm>

namespace tailrace {
namespace {

/// More parcels leave ranks less idle while the ring fills and drains; fewer make larger GEMMs.
constexpr int kParcelsPerRank = 4;

/// Up to `count` rows from `first` on, and perhaps none.
Rows rows_from(const Rows& rows, int first, int count) {
  return first < rows.count ? rows.slice(first, std::min(count, rows.count - first)) : Rows{};
}

}  // namespace

VisionTower::VisionTower(const VisionSpec& spec, const LayerSetup& setup)
    : shard_(setup.shard),
      shape_(spec.tower.shape),
      grid_(spec.tower.grid),
      merge_(spec.projector.merge),
      activation_type_(setup.device.activation_type(spec.compute_type)),
      tokens_(shape_.grid_side() * shape_.grid_side() + (spec.tower.class_token ? 1 : 0)),
      most_gemm_rows_(setup.device.traits().tower_rows),
      embedder_(shard_.rank == 0 ? create_patch_embedder(spec, setup) : nullptr) {
  const Share own = share_of(static_cast<int>(spec.tower.blocks.size()), 1, shard_);
  blocks_.reserve(own.count);
  for (int block = own.first; block < own.end(); ++block) blocks_.emplace_back(spec, spec.tower.blocks[block], setup);
}

int VisionTower::parcel_tiles(int tiles) const {
  return grid_ || shard_.ranks == 1 ? tiles : ceil_div(tiles, kParcelsPerRank * shard_.ranks);
}

int VisionTower::gemm_tiles(int tiles) const {
  return std::min(parcel_tiles(tiles), std::max(most_gemm_rows_ / tokens_, 1));
}

std::size_t VisionTower::passed_values(int tiles) const {
  return static_cast<std::size_t>(gemm_tiles(tiles)) * tokens_ * shape_.hidden_size;
}

void VisionTower::declare(Needs& needs, int tiles) const {
  const int rows = gemm_tiles(tiles) * tokens_;
  needs.span_head_dim = shape_.hidden_size / shape_.heads;
  if (embedder_) needs.matrices.push_back({&embedder_->projection(), rows});
  for (const VisionBlock& block : blocks_) block.declare(needs, rows);
}

VisionTower::Buffers VisionTower::carve(Arena& arena, int tiles) const {
  const int rows = parcel_tiles(tiles) * tokens_;
  int inner_width = embedder_ ? embedder_->scratch_width() : 0;
  for (const VisionBlock& block : blocks_) inner_width = std::max(inner_width, block.inner_width());
  return {.residual = arena.take_rows(DType::f32, tiles * tokens_, shape_.hidden_size),
          .qkv = arena.take_rows(activation_type_, rows, 3 * shape_.hidden_size),
          .attended = arena.take_rows(activation_type_, rows, shape_.hidden_size),
          .inner = arena.take_rows(activation_type_, gemm_tiles(tiles) * tokens_, inner_width)};
}

std::vector<VisionTower::Parcel> VisionTower::make_parcels(std::span<const TileGrid> grids,
                                                           const Rows& residual) const {
  const auto count = static_cast<int>(grids.size());
  const int inputs_each = grid_ ? 1 : parcel_tiles(count);
  std::vector<Parcel> parcels;
  int first_row = 0;
  for (int first = 0; first < count; first += inputs_each) {
    const TileGrid grid = grids[first];
    const int rows = std::min(inputs_each, count - first) * static_cast<int>(grid.tiles()) * tokens_;
    parcels.push_back({first,
                       {grid.columns, grid.rows, grid_ ? grid_->window : 0, merge_},
                       first_rows(residual, first_row + rows).slice(first_row, rows)});
    first_row += rows;
  }
  return parcels;
}

void VisionTower::run_parcel(Device& device, const Buffers& buffers, const Parcel& parcel,
                             const TowerInputs& inputs) const {
  const Rows& residual = parcel.residual;
  const Rows qkv = first_rows(buffers.qkv, residual.count);
  const Rows attended = first_rows(buffers.attended, residual.count);
  const auto each_run = [&, most = buffers.inner.count](const auto& body) {
    for (int first = 0; first < residual.count; first += most)
      body(RowSpan{first, std::min(most, residual.count - first)});
  };
  if (embedder_) {
    const TowerInputs own{inputs.on_device + parcel.first_input, inputs.on_host + parcel.first_input};
    each_run(
        [&](RowSpan run) { embedder_->run(device, own, parcel.grid, run.first, run.of(residual), buffers.inner); });
  }
  for (const VisionBlock& block : blocks_) {
    each_run([&](RowSpan run) { block.write_qkv(device, run.of(residual), run.of(qkv)); });
    if (grid_) device.grid_ops().apply_rope(qkv, {parcel.grid, shape_.heads, grid_->rope_base});
    const Spans spans = grid_ ? parcel.grid.spans(block.windowed()) : Spans{{{0, tokens_, residual.count / tokens_}}};
    device.attend_spans(qkv, spans, shape_.heads, attended);
    each_run([&](RowSpan run) { block.finish(device, run.of(attended), buffers.inner, run.of(residual)); });
  }
}

Rows VisionTower::forward(const Placement& placement, const Buffers& buffers, std::span<const TileGrid> grids,
                          const TowerInputs& inputs) const {
  const std::vector<Parcel> parcels = make_parcels(grids, buffers.residual);
  const auto count = static_cast<int>(parcels.size());
  const auto rows_of = [&](int parcel) { return parcel >= 0 && parcel < count ? parcels[parcel].residual : Rows{}; };
  int rows = 0;
  int longest = 0;
  for (const Parcel& parcel : parcels) {
    rows += parcel.residual.count;
    longest = std::max(longest, parcel.residual.count);
  }
  const auto [rank, ranks] = shard_;
  const int most_passed = buffers.inner.count;
  // Rank 0 is at parcel `lead`, and each other rank is one behind the one before it.
  for (int lead = 0; lead < count + ranks - 1; ++lead) {
    const Rows own = rows_of(lead - rank);
    if (own.count > 0) run_parcel(*placement.device, buffers, parcels[lead - rank], inputs);
    const Rows arriving = rows_of(lead - (rank + ranks - 1) % ranks);
    for (int first = 0; ranks > 1 && first < longest; first += most_passed) {
      placement.communicator->pass_on(rows_from(own, first, most_passed), rows_from(arriving, first, most_passed));
    }
  }
  return first_rows(buffers.residual, rows);
}

}  // namespace tailrace

#include "layers/vision/tower.h"

#include <algorithm>
#include <cmath>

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
      head_dim_(spec.tower.head_dim() + spec.tower.head_padding),
      head_padding_(spec.tower.head_padding),
      scales_scores_(spec.tower.scales_scores),
      tap_width_(spec.deepstack.empty() ? 0 : spec.projector.output.stacked_outputs()),
      all_blocks_(static_cast<int>(spec.tower.blocks.size())),
      own_blocks_(share_of(all_blocks_, 1, shard_)),
      activation_type_(setup.device.activation_type(spec.compute_type)),
      tokens_(shape_.grid_side() * shape_.grid_side() + (spec.tower.class_token ? 1 : 0)),
      most_gemm_rows_(setup.device.traits().tower_rows),
      embedder_(shard_.rank == 0 ? create_patch_embedder(spec, setup) : nullptr) {
  blocks_.reserve(own_blocks_.count);
  for (int block = own_blocks_.first; block < own_blocks_.end(); ++block) {
    blocks_.emplace_back(spec, spec.tower.blocks[block], setup);
  }
}

// A tap follows its parcel round the rest of the ring, unless rank 0 made it.
bool VisionTower::sends_tap(int block, int rank) const {
  const auto end_of = [&](int owner) { return share_of(all_blocks_, 1, {owner, shard_.ranks}).end(); };
  return block >= end_of(0) && block < end_of(rank);
}

// The ops take their frequencies and the scale of the scores from the padded size, so both are corrected here.
GridRope VisionTower::rope_of(const PatchGrid& grid, const GridSettings& settings) const {
  const double dimensions = head_dim_ - head_padding_;
  const double growth = head_dim_ / dimensions;
  return {
      .grid = grid,
      .heads = shape_.heads,
      .base = static_cast<float>(std::pow(settings.rope_base, growth)),
      .amplitude = static_cast<float>(std::pow(scales_scores_ ? growth : head_dim_, 0.25)),
      .x_first = settings.x_first,
      .second_factor = settings.staggers_axes ? static_cast<float>(std::pow(settings.rope_base, -2 / dimensions)) : 1};
}

int VisionTower::parcel_tiles(int tiles) const {
  return grid_ || shard_.ranks == 1 ? tiles : ceil_div(tiles, kParcelsPerRank * shard_.ranks);
}

int VisionTower::gemm_tiles(int tiles) const {
  return std::min(parcel_tiles(tiles), std::max(most_gemm_rows_ / tokens_, 1));
}

std::size_t VisionTower::passed_values(int tiles) const {
  return static_cast<std::size_t>(gemm_tiles(tiles)) * std::max(tokens_ * shape_.hidden_size, tap_width_);
}

void VisionTower::declare(Needs& needs, int tiles) const {
  const int rows = gemm_tiles(tiles) * tokens_;
  needs.span_head_dim = head_dim_;
  if (embedder_) needs.matrices.push_back({&embedder_->projection(), rows});
  for (const VisionBlock& block : blocks_) block.declare(needs, rows);
}

VisionTower::Buffers VisionTower::carve(Arena& arena, int tiles) const {
  const int rows = parcel_tiles(tiles) * tokens_;
  const int gemm_rows = gemm_tiles(tiles) * tokens_;
  std::size_t scratch_bytes = embedder_ ? embedder_->scratch_bytes(gemm_rows) : 0;
  for (const VisionBlock& block : blocks_) scratch_bytes = std::max(scratch_bytes, block.scratch_bytes(gemm_rows));
  return {.residual = arena.take_rows(DType::f32, tiles * tokens_, shape_.hidden_size),
          .qkv = arena.take_rows(activation_type_, rows, 3 * shape_.heads * head_dim_),
          .attended = arena.take_rows(activation_type_, rows, shape_.heads * head_dim_),
          .gemm_rows = gemm_rows,
          .scratch = arena.take_arena(scratch_bytes)};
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

void VisionTower::run_parcel(Device& device, const Buffers& buffers, const Parcel& parcel, const TowerInputs& inputs,
                             std::span<const TowerTap> taps) const {
  const Rows& residual = parcel.residual;
  const Rows qkv = first_rows(buffers.qkv, residual.count);
  const Rows attended = first_rows(buffers.attended, residual.count);
  const auto each_run = [&, most = buffers.gemm_rows](const auto& body) {
    for (int first = 0; first < residual.count; first += most)
      body(RowSpan{first, std::min(most, residual.count - first)});
  };
  if (embedder_) {
    const TowerInputs own{inputs.on_device + parcel.first_input, inputs.on_host + parcel.first_input};
    each_run(
        [&](RowSpan run) { embedder_->run(device, own, parcel.grid, run.first, run.of(residual), buffers.scratch); });
  }
  for (int index = 0; index < own_blocks_.count; ++index) {
    const VisionBlock& block = blocks_[index];
    each_run([&](RowSpan run) { block.write_qkv(device, run.of(residual), buffers.scratch, run.of(qkv)); });
    if (grid_) device.grid_ops().apply_rope(qkv, rope_of(parcel.grid, *grid_));
    const Spans spans = grid_ ? parcel.grid.spans(block.windowed()) : Spans{{{0, tokens_, residual.count / tokens_}}};
    device.attend_spans(qkv, spans, shape_.heads, attended);
    each_run([&](RowSpan run) { block.finish(device, run.of(attended), buffers.scratch, run.of(residual)); });
    for (const TowerTap& tap : taps) {
      if (tap.block == own_blocks_.first + index) tap.merger->project(residual, {&tap.outputs[parcel.first_input], 1});
    }
  }
}

Rows VisionTower::forward(const Placement& placement, const Buffers& buffers, std::span<const TileGrid> grids,
                          const TowerInputs& inputs, std::span<const TowerTap> taps) const {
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
  const int previous = (rank + ranks - 1) % ranks;
  // Every rank makes as many calls, whatever it has to send. The rows are tokens, or features if `tokens_each` is all
  // of a tile's.
  const auto pass_on = [&](const Rows& sent, const Rows& received, int tokens_each) {
    const int most = buffers.gemm_rows / tokens_each;
    for (int first = 0; first < longest / tokens_each; first += most) {
      placement.communicator->pass_on(rows_from(sent, first, most), rows_from(received, first, most));
    }
  };
  const auto sent_by = [&](int sender, const TowerTap& tap, int parcel) {
    return parcel >= 0 && parcel < count && sends_tap(tap.block, sender) ? tap.outputs[parcel] : Rows{};
  };
  // Rank 0 is at parcel `lead`, and each other rank is one behind the one before it.
  for (int lead = 0; lead < count + ranks - 1; ++lead) {
    const Rows own = rows_of(lead - rank);
    if (own.count > 0) run_parcel(*placement.device, buffers, parcels[lead - rank], inputs, taps);
    if (ranks == 1) continue;
    pass_on(own, rows_of(lead - previous), 1);
    for (const TowerTap& tap : taps) {
      if (!sends_tap(tap.block, ranks - 1)) continue;
      pass_on(sent_by(rank, tap, lead - rank), sent_by(previous, tap, lead - previous), tokens_);
    }
  }
  return first_rows(buffers.residual, rows);
}

}  // namespace tailrace

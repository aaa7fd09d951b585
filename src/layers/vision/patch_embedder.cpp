#include "layers/vision/patch_embedder.h"

namespace tailrace {
namespace {

std::shared_ptr<const Matrix> add_projection(const VisionSpec& spec, WeightList& weights) {
  MatrixSource source = spec.tower.patch_projection;
  source.padded = true;
  return weights.add_matrix(source, spec.compute_type);
}

/// For square tiles, with learned positions.
class TileEmbedder final : public PatchEmbedder {
 public:
  TileEmbedder(const VisionSpec& spec, WeightList& weights)
      : embedding_{.tile_size = spec.tower.shape.tile_size,
                   .patch_size = spec.tower.shape.patch_size,
                   .mean = spec.tower.mean,
                   .deviation = spec.tower.deviation,
                   .projection = add_projection(spec, weights),
                   .positions = weights.add_vector(spec.tower.positions),
                   .class_token = add_if_stored(spec.tower.class_token, weights)},
        norm_(add_norm(spec.tower.first_norm, weights)) {}

  const Matrix& projection() const override { return *embedding_.projection; }
  std::size_t scratch_bytes(int /*rows*/) const override { return 0; }

  void run(Device& device, const TowerInputs& inputs, const PatchGrid& /*grid*/, int first_row, const Rows& rows,
           Arena /*scratch*/) const override {
    device.embed_patches(embedding_, inputs.on_device + first_row / embedding_.tokens(), rows);
    if (norm_.weight) device.normalize(rows, norm_, rows);
  }

 private:
  PatchEmbedding embedding_;
  Norm norm_;
};

/// For a picture of any size, whose patches RoPE will place, with or without learned positions.
class GridEmbedder final : public PatchEmbedder {
 public:
  GridEmbedder(const VisionSpec& spec, const GridSettings& grid, const LayerSetup& setup)
      : format_{spec.tower.shape.patch_size, grid.frames, spec.tower.mean, spec.tower.deviation},
        projection_(add_projection(spec, setup.weights)),
        patch_type_(spec.tower.patch_norm ? DType::f32 : setup.device.activation_type(spec.compute_type)),
        patch_width_(round_up(projection_->inputs(), setup.device.traits().input_multiple)),
        patch_norm_(add_norm(spec.tower.patch_norm, setup.weights)),
        norm_(add_norm(spec.tower.first_norm, setup.weights)),
        table_side_(grid.table_side),
        axis_entries_(grid.axis_entries),
        positions_(table_side_ > 0 || axis_entries_ > 0 ? setup.weights.add_vector(spec.tower.positions) : nullptr) {}

  const Matrix& projection() const override { return *projection_; }

  std::size_t scratch_bytes(int rows) const override {
    Arena scratch;
    scratch.take_rows(patch_type_, rows, patch_width_);
    return scratch.bytes();
  }

  void run(Device& device, const TowerInputs& inputs, const PatchGrid& grid, int first_row, const Rows& rows,
           Arena scratch) const override {
    const Rows patches = scratch.take_rows(patch_type_, rows.count, patch_width_);
    PatchFormat format = format_;
    format.moving = inputs.on_host->height > grid.rows * grid.merge * format.patch_size;
    device.grid_ops().cut_patches(inputs.on_host->pixels, grid, format, first_row, patches);
    device.linear(patches, *projection_, rows, {.norm = patch_norm_.weight ? &patch_norm_ : nullptr});
    if (norm_.weight) device.normalize(rows, norm_, rows);
    if (table_side_ > 0) device.grid_ops().add_positions(*positions_, table_side_, grid, first_row, rows);
    if (axis_entries_ > 0) device.grid_ops().add_axis_positions(*positions_, axis_entries_, grid, first_row, rows);
  }

 private:
  PatchFormat format_;
  std::shared_ptr<const Matrix> projection_;
  DType patch_type_;
  int patch_width_;
  Norm patch_norm_;
  Norm norm_;
  int table_side_;
  int axis_entries_;
  std::shared_ptr<const Vector> positions_;
};

}  // namespace

std::unique_ptr<PatchEmbedder> create_patch_embedder(const VisionSpec& spec, const LayerSetup& setup) {
  if (spec.tower.grid) return std::make_unique<GridEmbedder>(spec, *spec.tower.grid, setup);
  return std::make_unique<TileEmbedder>(spec, setup.weights);
}

}  // namespace tailrace

#pragma once

#include <memory>
#include <vector>

#include "quantize/layer_tensors.h"
#include "quantize/rounding.h"

namespace tailrace {

/// The stored linears behind one GEMM, side by side as the columns of one panel of weights.
class Linears {
 public:
  explicit Linears(const MatrixSource& source);

  int inputs() const { return parts_.front().stored->inputs; }
  int columns() const { return static_cast<int>(columns_of_outputs_.size()); }
  /// `output` counts along the GEMM's stack of slices.
  int column_of(int output) const { return columns_of_outputs_[output]; }
  /// For messages.
  const StoredTensor& first_weight() const { return parts_.front().stored->weight; }

  /// Throws CheckpointError if a weight is not finite.
  OwnedPanel load(Workbench& bench) const;
  void store(Workbench& bench, const Panel& levels, const Grids& grids, const Recipe& recipe,
             LayerTensors& tensors) const;

  void multiply_inputs(std::span<const float> factors, LayerTensors& tensors) const;
  void divide_columns(std::span<const float> divisors, LayerTensors& tensors) const;

 private:
  struct Part {
    std::shared_ptr<const StoredMatrix> stored;
    int first_column = 0;

    Panel of(const Panel& all) const { return all.column_span(first_column, stored->outputs); }
  };

  std::vector<Part> parts_;
  std::vector<int> columns_of_outputs_;
};

/// A router or a delta net's gates, or else null. These stay in 16 bits: they are small, and their errors do much harm.
const MatrixSource* kept_matrix(const SublayerSpec& sublayer);

bool is_finite(Workbench& bench, const Panel& values);

}  // namespace tailrace

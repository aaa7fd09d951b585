#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "layers/experts_spec.h"
#include "layers/placement.h"

namespace tailrace {

/// One rank's part of all the layers whose MLP is a mixture of experts. There may be none.
class Experts {
 public:
  Experts(const DecoderSpec& part, const Placement& placement, WeightLoader& loader);

  void list_matrices(int rows, std::vector<MatrixUse>& uses) const;
  /// What `allocate` takes.
  std::size_t activation_bytes(int rows) const;
  void allocate(int rows);

  bool serve(std::size_t layer) const { return layers_.contains(layer); }
  /// Leaves this rank's term in `residual`, as `Placement::begin_term` has it.
  void write_term(std::size_t layer, const Rows& residual) const;

 private:
  struct Layer {
    Norm norm;
    std::shared_ptr<const Matrix> router;
    ExpertSet set;
    /// Null without a shared expert, or a share of it.
    std::shared_ptr<const Matrix> shared_gate_up;
    std::shared_ptr<const Matrix> shared_down;
  };

  struct Activations {
    ExpertScratch scratch;
    Rows scores;
    Rows shared_gated;
    Rows shared_term;

    std::vector<Rows*> all();
  };

  Activations unplaced_activations(int rows) const;

  Placement placement_;
  DType activation_type_;
  bool batch_invariant_;
  std::map<std::size_t, Layer> layers_;
  std::shared_ptr<ExpertOps> ops_;
  Buffer memory_;
  Activations activations_;
};

}  // namespace tailrace

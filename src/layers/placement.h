#pragma once

#include "device/communicator.h"
#include "device/device.h"

namespace tailrace {

/// Where a layer runs: one rank's device, and its link to the other ranks. Both outlive the layer.
class Placement {
 public:
  Placement(Device& device, Communicator& communicator) : device_(&device), communicator_(&communicator) {}

  Device& device() const { return *device_; }
  Communicator& communicator() const { return *communicator_; }
  int rank() const { return communicator_->rank(); }
  int ranks() const { return communicator_->ranks(); }

  /// Adds matrix * input, times any `scale`, to the f32 `residual`.
  void add_product(const Rows& input, const Matrix& matrix, const Rows& residual, const Vector* scale = nullptr) const;
  /// Makes `residual` this rank's term of the next residual, which is the sum over the ranks. Only rank 0's term keeps
  /// the old one.
  void begin_term(const Rows& input, const Matrix& matrix, const Rows& residual) const;

 private:
  Device* device_;
  Communicator* communicator_;
};

}  // namespace tailrace

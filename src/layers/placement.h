#pragma once

#include "device/communicator.h"
#include "device/device.h"

namespace tailrace {

/// Where a layer runs: one rank's device, and its link to the other ranks. Both outlive the layer.
class Placement {
 public:
  /// Throws InvalidArgumentError for more than one rank.
  Placement(Device& device, Communicator& communicator);

  Device& device() const { return *device_; }

  /// Ends a layer: adds matrix * input, summed over the ranks and times any `scale`, to the f32 `residual`.
  void add_product(const Rows& input, const Matrix& matrix, const Rows& residual, const Vector* scale = nullptr) const;

 private:
  Device* device_;
};

}  // namespace tailrace

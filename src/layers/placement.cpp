#include "layers/placement.h"

#include "base/error.h"

namespace tailrace {

Placement::Placement(Device& device, Communicator& communicator) : device_(&device) {
  if (communicator.ranks() != 1) {
    throw InvalidArgumentError(
        concat("A model cannot be split over ", communicator.ranks(), " devices in this version. Use tp=1."));
  }
}

void Placement::add_product(const Rows& input, const Matrix& matrix, const Rows& residual, const Vector* scale) const {
  device_->linear(input, matrix, residual, {.accumulate = true, .output_scale = scale});
}

}  // namespace tailrace

#include "layers/placement.h"

namespace tailrace {

void Placement::begin_term(const Rows& input, const Matrix& matrix, const Rows& residual) const {
  device_->linear(input, matrix, residual, {.accumulate = rank() == 0, .may_round_input = true});
}

void Placement::add_product(const Rows& input, const Matrix& matrix, const Rows& residual, const Vector* scale) const {
  device_->linear(input, matrix, residual, {.accumulate = true, .output_scale = scale});
}

}  // namespace tailrace

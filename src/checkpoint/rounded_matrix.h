#pragma once

#include <memory>

#include "base/stored_matrix.h"

namespace tailrace {

/// Whether it is dense, and of a shape that the devices run in 4 bits.
bool can_round(const StoredMatrix& matrix);

/// `dense` as `packed_int4`, by asymmetric round-to-nearest in the largest groups that divide its inputs. Nothing is
/// read or allocated until its tensors are. Every scale is a normal number in both fp16 and bf16.
/// Releasing the mapped weights discards them, so map them again before the next use.
std::shared_ptr<const StoredMatrix> rounded_matrix(const StoredMatrix& dense);

}  // namespace tailrace

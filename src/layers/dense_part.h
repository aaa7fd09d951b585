#pragma once

#include "layers/sharding.h"

namespace tailrace {

/// These outputs of a source with one slice and no bias, as a dense matrix, which may be `transposed`. Quantised
/// weights become `compute_type`. Nothing is read or allocated until its weights are.
MatrixSource dense_part(const MatrixSource& source, Share outputs, bool transposed, DType compute_type);

}  // namespace tailrace

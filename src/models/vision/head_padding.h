#pragma once

#include "layers/vision/spec.h"

namespace tailrace {

/// Widens the heads of a tower to a multiple of 16, as tensor cores need, with weights of zero. The tower computes
/// what it did. It must have no norm that spans the heads.
void pad_heads(TowerSpec& tower);

}  // namespace tailrace

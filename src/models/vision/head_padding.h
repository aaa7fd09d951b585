#pragma once

#include "layers/vision/spec.h"

namespace tailrace {

/// Widens the heads of a tower that has a grid to a multiple of 16, as tensor cores need, with weights of zero.
/// The tower computes what it did.
void pad_heads(TowerSpec& tower);

}  // namespace tailrace

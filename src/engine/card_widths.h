#pragma once

#include "models/model.h"

namespace tailrace {

/// Throws CheckpointError, naming the tensor, if a linear layer has a count of inputs that a card cannot multiply.
/// A card's loader cannot tell, since it pads every matrix for the sake of a tower's patches.
void check_card_widths(const Model& model);

}  // namespace tailrace

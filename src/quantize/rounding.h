#pragma once

#include <span>
#include <vector>

#include "quantize/statistics.h"

// The recipe for one matrix of weights, which is [inputs, outputs].
namespace tailrace {

/// A factor for each input, by which its weights are multiplied and the input divided: the power of its mean magnitude
/// under which plain rounding harms the outputs least. Inputs with equal `ties`, if there are any, get equal factors.
std::vector<float> search_factors(Workbench& bench, const Panel& weights, const Statistics& statistics,
                                  const GroupShape& group, std::span<const int> ties);

/// [groups, outputs].
struct Grids {
  OwnedPanel scales;
  OwnedPanel zeros;
};

/// Multiplies `weights` by `factors`, corrects them for upstream error, and replaces them with their levels.
Grids round_weights(Workbench& bench, const Panel& weights, Statistics statistics, const GroupShape& group,
                    const std::vector<float>& factors);

/// The most device memory that these take at once, with the weights and their statistics.
std::size_t rounding_bytes(std::size_t inputs, std::size_t outputs);

}  // namespace tailrace

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "device/common/routing.h"
#include "layers/decoder_spec.h"

namespace tailrace {

/// The calibration rows that reach one expert.
struct RoutedRows {
  /// Rising, among the rows of all samples.
  std::vector<std::int32_t> rows;
  /// The factor on the expert's term in each.
  std::vector<float> shares;

  /// The sum of the shares' squares.
  double energy() const;
  /// How many rows of equal shares would tell as much. 0 if there is none.
  double effective_count() const;
};

/// Each expert as a sublayer of its own, and then any shared expert. `mixture` has an `ExpertsSpec`.
std::vector<SublayerSpec> experts_of(const SublayerSpec& mixture);

/// Adds a row to those of the experts that take it. `scores` are its router's, all finite, and `routed` has an entry
/// for each expert, in the order of `experts_of`.
void route_row(std::int32_t row, const float* scores, const Routing& routing, const RouterTerms& terms,
               std::span<RoutedRows> routed);

}  // namespace tailrace

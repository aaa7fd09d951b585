#pragma once

#include "quantize/routing.h"
#include "quantize/statistics.h"

// An expert sees a small part of the calibration rows, or none, and error feedback would fit those few at the cost of
// all others. So its statistics gain made-up rows, which decide only where it has too few of its own.
namespace tailrace {

/// For its first GEMM they are like the `all_rows` rows that the whole layer sees, whose statistics are `all`.
void add_layer_prior(Workbench& bench, const Statistics& own, const RoutedRows& routed, const Statistics& all,
                     int all_rows);

/// For its second they are uncorrelated and of one size, under which feedback and scaling do nothing. So are those that
/// the whole layer's statistics gain. `rows` counts those that it has.
void add_flat_prior(Workbench& bench, const Statistics& own, double rows);

}  // namespace tailrace

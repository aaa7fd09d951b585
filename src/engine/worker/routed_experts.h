// Takes rank 0's `RouteLog` to the requests that ask for it. Both functions do nothing for a step without any such.
#pragma once

#include "engine/worker/rank.h"
#include "engine/worker/step.h"

namespace tailrace {

/// After the step's layers. Copies out its rows' entries, and from the pages those of earlier tokens that a request
/// lacks: the prefix cache's.
void download_routes(Step& step, const Rank& rank);

/// Once the step has ended: gives a chunk's request those, bar the rows of rejected drafts, which start at `end`.
void hand_over_routes(const Step& step, const RouteShape& shape, std::size_t chunk, int end, int rejected);

}  // namespace tailrace

#pragma once

#include "quantize/workbench.h"

namespace tailrace {

/// Adds `damping`, which is positive, to the diagonal of the positive semidefinite `square`, and factors that in place
/// as transpose(R) R. The upper triangle then holds R, and the lower its transpose.
void factor_damped(Workbench& bench, const Panel& square, float damping);

/// Multiplies `values`, in place, by the inverse of the matrix that `factor_damped` turned into `factor`.
void solve(Workbench& bench, const Panel& factor, const Panel& values);

}  // namespace tailrace

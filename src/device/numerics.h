#pragma once

namespace tailrace {

/// The trades between speed and exactness that a caller may ask for. Those that cost accuracy are off by default.
struct Numerics {
  /// Bits of a cached key or value: 16 for the device's own type, or 8 or 4.
  int cache_bits = 16;
  /// A GPU may round the inputs of a decoder's large GEMMs to FP8.
  bool fp8_activations = false;
  /// The same for FP8 matrices alone, since their checkpoint declares it, and only where a GPU can.
  bool declared_fp8_activations = false;
  /// A row's bits must not depend on the rest of its batch, nor on how its sequence was chunked into steps.
  bool batch_invariant = false;
  /// A quantised model's head may be shortlisted, which changes no token: see device/shortlist.h.
  bool head_shortlist = true;
};

}  // namespace tailrace

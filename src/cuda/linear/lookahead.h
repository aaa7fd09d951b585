#pragma once

#include <cstddef>
#include <map>
#include <span>

#include "cuda/sizes/packed.h"
#include "device/needs.h"

namespace tailrace::cuda {

/// With few rows, memory idles through much of a small matrix's kernel and of attention. So a GEMV asks L2 for some
/// later weights once it has asked for all its own. Matrices lie in memory in the order of their use.
class Lookahead {
 public:
  Lookahead() = default;
  explicit Lookahead(std::span<const MatrixUse> matrices);

  /// Often empty.
  std::span<const std::byte> of(const PackedMatrix& matrix) const;

 private:
  /// Empty if something else lies between, such as experts.
  std::span<const std::byte> following(std::span<const std::byte> weights) const;

  std::map<const std::byte*, std::size_t> sizes_;
};

}  // namespace tailrace::cuda

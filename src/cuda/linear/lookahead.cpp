#include "cuda/linear/lookahead.h"

#include <algorithm>

namespace tailrace::cuda {
namespace {

constexpr std::size_t kMegabyte = std::size_t{1} << 20U;

std::span<const std::byte> part_of(std::span<const std::byte> weights, std::size_t first, std::size_t most) {
  weights = weights.subspan(std::min(first, weights.size()));
  return weights.first(std::min(most, weights.size()));
}

}  // namespace

Lookahead::Lookahead(std::span<const MatrixUse> matrices) {
  for (const MatrixUse& use : matrices) {
    const PackedMatrix& matrix = packed_of(*use.matrix);
    sizes_[matrix.weights] = matrix.weight_bytes();
  }
}

std::span<const std::byte> Lookahead::following(std::span<const std::byte> weights) const {
  // Room for a bias.
  constexpr std::uintptr_t kMostGap = kMegabyte / 4;
  const auto next = sizes_.upper_bound(weights.data());
  if (weights.empty() || next == sizes_.end()) return {};
  const auto gap = reinterpret_cast<std::uintptr_t>(next->first) - reinterpret_cast<std::uintptr_t>(weights.data());
  return gap <= weights.size() + kMostGap ? std::span(next->first, next->second) : std::span<const std::byte>();
}

// The next kernel fetches its own first weights: all of a small matrix, or some 29 MB of a large one. The amounts were
// tuned on an H100, where more would delay the kernels' inputs.
std::span<const std::byte> Lookahead::of(const PackedMatrix& matrix) const {
  constexpr std::size_t kSmallBytes = 16 * kMegabyte;
  if (matrix.weight_bytes() > kSmallBytes) return {};
  const std::span next = following({matrix.weights, matrix.weight_bytes()});
  return next.size() <= kSmallBytes ? part_of(following(next), 0, 8 * kMegabyte)
                                    : part_of(next, 29 * kMegabyte, 6 * kMegabyte);
}

}  // namespace tailrace::cuda

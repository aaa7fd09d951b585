#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/vector/math.h"
#include "device/batch.h"

namespace tailrace::cpu {

/// Softmax proceeds a page at a time, and a key that a query cannot see gets a weight of exactly zero. So a query's
/// bits do not depend on which others share its tile.
template <typename Simd>
class AttentionKernel {
 public:
  static void attend_page(const PageVisit& visit) {
    for (int first = 0; first < visit.count; first += kTileRows) {
      with_constant<kTileRows>(visit.count - first, [&](auto rows) { attend_tile<rows()>(visit, first); });
    }
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kTileWidth = 2 * Simd::kLanes;

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void attend_tile(const PageVisit& visit, int first) {
    SoftmaxState* states = visit.states + first;
    const auto visible_to = [&](int row) {
      return std::clamp(states[row].visible - visit.first_token, 0, kPageTokens);
    };
    // Entries beyond these may never have been written.
    const int tokens = visible_to(Rows - 1);
    if (tokens == 0) return;
    const std::size_t stride = visit.padded_head_size;

    alignas(64) float scores[Rows][kPageTokens];
    for (int token = 0; token < tokens; token += kTileWidth) {
      Tile<Simd, Rows> tile;
      tile.multiply(visit.queries + first * stride, stride, 1, visit.keys + token, kPageTokens, visit.head_size);
      tile.for_each([&](Floats sum, int row, int column) { Simd::store(&scores[row][token + column], sum); });
    }

    float decays[Rows];
    for (int row = 0; row < Rows; ++row) {
      decays[row] = weigh(scores[row], visible_to(row), round_up(tokens, Simd::kLanes), states[row]);
    }

    for (int dimension = 0; dimension < visit.head_size; dimension += kTileWidth) {
      float* sums = visit.sums + first * stride + dimension;
      Tile<Simd, Rows> tile;
      tile.for_each([&](Floats& sum, int row, int column) {
        sum = Simd::load(sums + row * stride + column) * Simd::splat(decays[row]);
      });
      tile.multiply(&scores[0][0], kPageTokens, 1, visit.values + dimension, stride, tokens);
      tile.for_each([&](Floats sum, int row, int column) { Simd::store(sums + row * stride + column, sum); });
    }
  }

  /// Turns `count` scores into weights, and returns the factor by which earlier pages' weights shrink.
  static float weigh(float* scores, int visible, int count, SoftmaxState& state) {
    for (int token = visible; token < count; ++token) scores[token] = -INFINITY;
    Floats largest = Simd::splat(state.largest);
    for (int token = 0; token < count; token += Simd::kLanes) largest = Simd::max(largest, Simd::load(scores + token));
    largest = Simd::splat(Simd::largest_lane(largest));
    Floats mass = {};
    for (int token = 0; token < count; token += Simd::kLanes) {
      const Floats weights = exponential<Simd>(Simd::load(scores + token) - largest);
      Simd::store(scores + token, weights);
      mass += weights;
    }
    const float decay = exponential<Simd>(Simd::splat(state.largest) - largest)[0];
    state.largest = largest[0];
    state.mass = state.mass * decay + sum_of_lanes<Simd>(mass);
    return decay;
  }
};

}  // namespace tailrace::cpu

#pragma once

#include <algorithm>
#include <cstdint>

#include "device/common/arena.h"
#include "device/experts.h"

namespace tailrace {

/// One of a row's experts. A row and a choice make a pair, whose number is row * `taken()` + the choice's place.
struct ExpertChoice {
  /// Among those held, or -1 for another rank's.
  std::int32_t expert = -1;
  float weight = 0;
};

/// What `ExpertOps::mix` works in.
struct ExpertScratch {
  static constexpr int kGemms = 2;

  /// How many pairs each expert has, and in a second row a GPU's progress through the GEMMs. They must start as zeros,
  /// and every call leaves them so; they come first, where no other set's rows can overwrite them.
  Rows counts;
  /// Each expert's pairs.
  Rows members;
  Rows normed;
  // These three have a row for each pair.
  Rows gated;
  Rows terms;
  Rows choices;
  /// For the host, whose GEMMs do not gate outputs that alternate.
  Rows alternating;

  static ExpertScratch carve(Arena& arena, const ExpertSet& set, int rows, DType activation_type) {
    const int pairs = rows * set.routing.taken();
    return {.counts = arena.take_rows(DType::i32, 2, kGemms + kMaxExperts + 1),
            .members = arena.take_rows(DType::i32, set.held(), rows),
            .normed = arena.take_rows(activation_type, rows, set.hidden_size),
            .gated = arena.take_rows(activation_type, pairs, set.intermediate_size()),
            .terms = arena.take_rows(activation_type, pairs, set.hidden_size),
            .choices = arena.take_rows(DType::i32, pairs, sizeof(ExpertChoice) / sizeof(std::int32_t)),
            .alternating = arena.take_rows(DType::f32, set.alternates() && activation_type == DType::f32 ? rows : 0,
                                           2 * set.intermediate_size())};
  }

  static std::size_t bytes(const Needs& needs, DType activation_type) {
    std::size_t most = 0;
    for (const ExpertSet* set : needs.experts) {
      Arena arena;
      carve(arena, *set, needs.rows, activation_type);
      most = std::max(most, arena.bytes());
    }
    return most;
  }
};

}  // namespace tailrace

#include "engine/scheduler/row_budget.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

/// A paced step has a multiple of this many rows, which fills whole waves of a GPU's tiles.
constexpr int kPacedRowMultiple = 512;

}  // namespace

void RowBudget::pace(const PromptCost& cost, int decode_rows) {
  cost_ = &cost;
  step_rows_ = decode_rows;
  fewest_step_rows_ = round_up(decode_rows + kPacedRowMultiple / 2, kPacedRowMultiple);
}

int RowBudget::offer(int start, int wanted) {
  const int rows = std::min(wanted, left_);
  const auto fits = [&](int count) { return (*cost_)(start, count) <= share_left_; };
  if (cost_ == nullptr || fits(rows)) return rows;
  int most = std::max(fewest_step_rows_ - step_rows_, -(step_rows_ % kPacedRowMultiple));
  while (most + kPacedRowMultiple < rows && fits(most + kPacedRowMultiple)) most += kPacedRowMultiple;
  left_ = std::clamp(most, 0, left_);
  return std::min(rows, left_);
}

void RowBudget::spend(int start, int rows) {
  left_ = std::max(left_ - rows, 0);
  is_untouched_ = is_untouched_ && rows == 0;
  step_rows_ += rows;
  if (cost_ != nullptr) share_left_ -= (*cost_)(start, rows);
}

}  // namespace tailrace

#pragma once

#include <functional>

namespace tailrace {

/// What a prompt's rows from position `start` on take, as a share of the longest step that a stream should wait for.
using PromptCost = std::function<double(int start, int rows)>;

/// Hands out one step's rows for prompts.
class RowBudget {
 public:
  explicit RowBudget(int rows) : left_(rows) {}

  /// Bounds the prompts' cost too, in a step that also decodes so many rows. `cost` outlives the budget.
  void pace(const PromptCost& cost, int decode_rows);
  /// How many of the `wanted` rows from position `start` on the step can take.
  int offer(int start, int wanted);
  void spend(int start, int rows);
  /// Leaves no rows for later prompts.
  void close() { left_ = 0; }
  bool is_spent() const { return left_ == 0; }
  bool is_untouched() const { return is_untouched_; }

 private:
  int left_;
  bool is_untouched_ = true;
  const PromptCost* cost_ = nullptr;
  double share_left_ = 1;
  int step_rows_ = 0;
  int fewest_step_rows_ = 0;
};

}  // namespace tailrace

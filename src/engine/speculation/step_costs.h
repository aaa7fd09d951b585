#pragma once

#include <map>

#include "device/sizes.h"
#include "models/model.h"

namespace tailrace {

/// What a step takes, from the model's sizes and the device's traits. The unit is the time to read one byte.
class StepCosts {
 public:
  StepCosts(const Model& model, const DeviceTraits& traits);

  /// Of the GEMMs over so many rows.
  double gemms(int rows) const;
  /// Of attention over `length` tokens: for a sequence's first row, and for each further one.
  double first_attention(int length) const { return keys(length) * key_bytes_ + state_bytes_; }
  double further_attention(int length) const { return keys(length) * key_work_ + state_bytes_ / 2; }
  /// Of a prompt's rows from position `start` on, in a step that has enough to keep the device's arithmetic busy.
  double prompt(int start, int rows) const { return rows * (dense_.work + keys(start + rows / 2) * prompt_key_work_); }
  /// Of a learned drafter's proposals.
  double drafter(int sequences) const;

 private:
  struct Weights {
    double bytes = 0;
    /// What each row's multiply-adds take.
    double work = 0;

    void add(const MatrixSource& matrix, double used_share, const DeviceTraits& traits);
    double over(double rows, double more_bytes = 0) const;
  };

  /// Summed over the layers.
  double keys(int length) const;

  Weights dense_;
  double expert_bytes_ = 0;
  /// Of a layer's experts, for one row.
  double chosen_share_ = 0;
  /// From a window to its count of layers.
  std::map<int, int> windows_;
  double key_bytes_ = 0;
  double key_work_ = 0;
  double prompt_key_work_ = 0;
  /// A sequence's recurrent state, read and written.
  double state_bytes_ = 0;
  /// Of one pass.
  Weights drafter_;
  int drafter_passes_ = 0;
  int drafter_rows_ = 0;
};

}  // namespace tailrace

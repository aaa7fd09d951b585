#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/stored_matrix.h"
#include "device/batch.h"
#include "device/weights.h"

namespace tailrace {

/// One stored linear layer's result gains scale * lora_b * lora_a * input.
struct LoraPair {
  std::shared_ptr<const StoredMatrix> lora_a;
  std::shared_ptr<const StoredMatrix> lora_b;
  float scale = 0;
};

/// An adapter, checked against the model.
struct Lora {
  std::string name;
  /// By the `module_name` of the model's matrix. So a pair is stacked and sharded exactly as that matrix is.
  std::map<std::string, LoraPair> pairs;
};

/// In the order of their `BatchRow::adapter`.
struct LoraSpec {
  /// The model's own Partial LoRA, for image rows. Most have no pairs here.
  Lora image;
  /// The caller's.
  std::vector<Lora> adapters;

  std::vector<std::string> names() const;
  /// Every adapter's terms for `matrix`. Empty if none touches it.
  LoraParts parts_of(const MatrixSource& matrix) const;
};

/// "model.layers.0.mlp.up_proj".
inline std::string module_name(const StoredMatrix& matrix) {
  return matrix.weight.name.substr(0, matrix.weight.name.rfind('.'));
}

/// The part of a step that goes through the adapters.
struct LoraRows {
  /// Holds all the rows that have terms, and may hold others. Empty in a step that has none.
  RowSpan span;
  /// As `AdapterOps::plan` takes them, counted from the span's start.
  std::vector<RowSpan> image_runs;
};

/// `rows` are in host memory. If any has one of the caller's adapters, the span is all of them.
LoraRows find_lora_rows(std::span<const BatchRow> rows, bool adapts_images);

}  // namespace tailrace

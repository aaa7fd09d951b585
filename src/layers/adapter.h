#pragma once

#include <memory>
#include <vector>

#include "device/device.h"
#include "layers/decoder_spec.h"
#include "layers/placement.h"

namespace tailrace {

/// The `BatchRow::adapter` of image rows.
inline constexpr int kImageAdapter = 0;

struct RowSpan {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  Rows of(const Rows& rows) const { return rows.slice(first, count); }
};

class LoraProduct;

/// Those of a layer's products that the caller's adapters touch. The others are null.
struct LoraLayer {
  const LoraProduct* qkv = nullptr;
  const LoraProduct* output = nullptr;
  const LoraProduct* gate_up = nullptr;
  const LoraProduct* down = nullptr;
};

/// What every layer's adapters are given in one step.
struct AdapterStep {
  /// Holds all the rows that have an adapter, and may hold others. Empty in a step that has none.
  RowSpan span;
  /// Device memory: the span's own.
  const BatchRow* rows = nullptr;
  /// Scratch.
  Rows reduced;
  Rows addend;
  Rows up_addend;
  /// Of the layer at hand. Empty in a step in which no row has one of the caller's adapters.
  LoraLayer lora = {};
};

/// The low-rank term that one linear layer gains at image rows. It may be absent, and then no step may have a span.
class Adapter {
 public:
  Adapter(const AdapterSpec& spec, DType compute_type, const Placement& placement, WeightLoader& loader);

  /// The term for the span's rows of the f32 `residual`, written to `scratch`. Empty without a span.
  Rows term(const Rows& residual, const Norm& norm, const AdapterStep& step, const Rows& scratch) const;
  /// Adds the term for the span's rows of `input` to those of `residual`.
  void add_to(const Rows& input, const AdapterStep& step, const Rows& residual) const;

  void list_matrices(int rows, std::vector<MatrixUse>& uses) const;

 private:
  Rows reduce(const Rows& input, const Norm* norm, const AdapterStep& step) const;

  Placement placement_;
  float scale_;
  std::shared_ptr<const Matrix> reduce_;
  std::shared_ptr<const Matrix> expand_;
};

/// `Device::linear` for options whose addends cover only `span`.
void linear_with_addends(Device& device, const Rows& input, const Matrix& matrix, const Rows& output, RowSpan span,
                         const LinearOptions& options);

}  // namespace tailrace

#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

/// The kernels read a row 16 bytes at a time, so a GEMM's inputs are a multiple of this.
inline constexpr int kInputMultiple = 8;

/// Checks each weight's shape against the kernels, and lays all out in two allocations: the model's and LoRA's.
class GpuWeightList : public virtual WeightList {
 public:
  std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) override;
  std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) override;
  std::shared_ptr<const LoraSet> add_lora(const LoraParts& parts, DType compute_type) override;
  /// They lie one after another, so they are evenly spaced.
  std::vector<std::shared_ptr<const Matrix>> add_experts(std::span<const MatrixSource> sources,
                                                         DType compute_type) override;
  std::size_t device_bytes() const override { return lay_out(nullptr, false) + lay_out(nullptr, true); }

 protected:
  using Matrices = std::vector<std::pair<std::shared_ptr<GpuMatrix>, MatrixSource>>;
  using Vectors = std::vector<std::pair<std::shared_ptr<GpuVector>, StoredTensor>>;

  /// Points every handle of the model, or of LoRA, into `memory`, which may be null, and returns the bytes that they
  /// take. A scattered matrix's `input_order` is followed by each slice's stored groups, which loading reads.
  std::size_t lay_out(const Buffer& memory, bool of_lora) const;

  const Matrices& matrices(bool of_lora) const { return of_lora ? lora_matrices_ : matrices_; }
  const Vectors& vectors() const { return vectors_; }

 private:
  Matrices matrices_;
  Matrices lora_matrices_;
  Vectors vectors_;
};

}  // namespace tailrace::cuda

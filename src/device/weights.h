#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "base/stored_matrix.h"

namespace tailrace {

/// A run of one stored matrix's outputs. For a quantised matrix both figures are multiples of 8.
struct MatrixSlice {
  std::shared_ptr<const StoredMatrix> stored;
  int first_output = 0;
  int outputs = 0;
};

/// How a gated matrix joins its gate and its up projection.
enum class Gating : std::uint8_t {
  /// silu(gate) * up.
  silu,
  /// gelu_tanh(gate) * up.
  gelu_tanh,
  /// gpt-oss's: g * sigmoid(1.702 g) * (u + 1), where g is min(gate, 7) and u is `up` clamped to -7 and 7.
  clamped,
};

/// A matrix to pack: its slices stacked in order. They agree in format, inputs and group size.
/// Slices of one stored matrix share its pointer, so that its bytes are read once. A slice with no bias adds zero.
struct MatrixSource {
  std::vector<MatrixSlice> slices;
  /// The first half of the stack is the gate and the second the up projection: the GEMM joins them by `gating`.
  bool gated = false;
  /// The run of the stored inputs that the matrix takes; a count of 0 is all of them. For a quantised matrix both
  /// figures are multiples of 32.
  int first_input = 0;
  int input_count = 0;
  /// False leaves out the slices' biases, which another rank adds.
  bool biased = true;
  /// Marks a dense head that is worth a rough copy, from which a device may shortlist tokens: see `LinearOptions`.
  bool shortlisted = false;
  /// If not 0, ranks may shard the inputs at any multiple of this. A device that rounds inputs in groups keeps these
  /// within such runs, so that it rounds alike however many ranks there are.
  int input_unit = 0;
  /// Marks a dense matrix whose inputs need not be a multiple of `DeviceTraits::input_multiple`. Its rows then have
  /// spare columns up to one, which count for nothing if they are finite.
  bool padded = false;
  Gating gating = Gating::silu;

  int inputs() const { return input_count > 0 ? input_count : slices.front().stored->inputs; }
  /// Of a quantised matrix. A shard boundary inside a stored group gives smaller groups, which repeat its scale and
  /// zero point.
  int group_size() const { return std::gcd(slices.front().stored->group_size, std::gcd(first_input, inputs())); }

  int stacked_outputs() const {
    int total = 0;
    for (const MatrixSlice& slice : slices) total += slice.outputs;
    return total;
  }
};

/// A matrix in its device's own layout.
class Matrix {
 public:
  explicit Matrix(const MatrixSource& source)
      : outputs_(source.stacked_outputs() / (source.gated ? 2 : 1)),
        inputs_(source.inputs()),
        gated_(source.gated),
        gating_(source.gating) {}
  virtual ~Matrix() = default;

  /// The width of a GEMM's result, after any gating.
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  bool gated() const { return gated_; }
  Gating gating() const { return gating_; }

 private:
  int outputs_;
  int inputs_;
  bool gated_;
  Gating gating_;
};

/// A vector of weights in its device's own layout.
class Vector {
 public:
  virtual ~Vector() = default;
};

/// The `BatchRow::adapter` of image rows, which a model with Partial LoRA adapts, and of the caller's first adapter.
inline constexpr int kImageAdapter = 0;
inline constexpr int kFirstLora = 1;

/// What one adapter adds to a linear layer's result: scale * lora_b * lora_a * input. Both matrices are dense, with no
/// bias. Without slices it adds nothing.
struct LoraTerm {
  MatrixSource lora_a;
  MatrixSource lora_b;
  float scale = 0;

  int rank() const { return lora_a.stacked_outputs(); }
};

/// A run of a matrix's stacked outputs. On a GPU it is a multiple of 8 long.
struct LoraPart {
  int outputs = 0;
  /// By `BatchRow::adapter`. The image adapter has terms only where a part is all the outputs, or a gated half.
  std::vector<LoraTerm> terms;
};

/// Every adapter's terms for one matrix, at least one of which has slices. All take the same inputs.
using LoraParts = std::vector<LoraPart>;

struct Needs;

/// `LoraParts` in their device's own layout.
class LoraSet {
 public:
  virtual ~LoraSet() = default;
  virtual void declare(Needs& needs) const = 0;
};

/// Collects a model's weights, and tells their cost. Nothing is allocated or read.
class WeightList {
 public:
  virtual ~WeightList() = default;

  // `compute_type` is the model's 16-bit type. These throw CheckpointError for a shape that the device cannot run.

  virtual std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) = 0;
  virtual std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) = 0;
  /// All of a model's sets have the same count of adapters.
  virtual std::shared_ptr<const LoraSet> add_lora(const LoraParts& parts, DType compute_type) = 0;

  /// The same projection of each of a layer's experts. They agree in shape and format, and all or none have a bias.
  virtual std::vector<std::shared_ptr<const Matrix>> add_experts(std::span<const MatrixSource> sources,
                                                                 DType compute_type) {
    std::vector<std::shared_ptr<const Matrix>> matrices;
    for (const MatrixSource& source : sources) matrices.push_back(add_matrix(source, compute_type));
    return matrices;
  }

  /// The device memory that they will take.
  virtual std::size_t device_bytes() const = 0;
};

/// Called on the loading thread now and then. What it throws ends the load and is passed on.
using LoadProgress = std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)>;

/// Loads its list in one pass. A handle is usable once `load` has returned. It keeps its memory alive and must not
/// outlive the device.
class WeightLoader : public virtual WeightList {
 public:
  /// Loads these weights and those of `peers`, the loaders of other ranks' devices of the same kind and kernel path.
  /// Bytes that several want (the same source, at the same offset) are read once, and count once in the progress.
  virtual void load_with(std::span<WeightLoader* const> peers, const LoadProgress& progress) = 0;
  void load(const LoadProgress& progress) { load_with({}, progress); }
};

}  // namespace tailrace

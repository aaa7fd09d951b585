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

/// A matrix to pack: its slices stacked in order. They agree in format, inputs and group size.
/// Slices of one stored matrix share its pointer, so that its bytes are read once. A slice with no bias adds zero.
struct MatrixSource {
  std::vector<MatrixSlice> slices;
  /// The first half of the stack is the gate and the second the up projection: the product gives silu(gate) * up.
  bool gated = false;
  /// The run of the stored inputs that the matrix takes; a count of 0 is all of them. For a quantised matrix both
  /// figures are multiples of 32. On a card they are multiples of 8 for a dense one.
  int first_input = 0;
  int input_count = 0;
  /// False leaves out the slices' biases, which another rank adds.
  bool biased = true;
  /// Marks a dense head that is worth a rough copy, from which a device may shortlist tokens: see `LinearOptions`.
  bool shortlisted = false;
  /// If not 0, ranks may part the inputs at any multiple of this. A device that rounds inputs in groups keeps these
  /// within such runs, so that it rounds alike however many ranks there are.
  int input_unit = 0;

  int inputs() const { return input_count > 0 ? input_count : slices.front().stored->inputs; }
  /// Of a quantised matrix. A cut inside a stored group gives smaller ones, which repeat its scale and zero point.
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
      : outputs_(source.stacked_outputs() / (source.gated ? 2 : 1)), inputs_(source.inputs()), gated_(source.gated) {}
  virtual ~Matrix() = default;

  /// The width of a product's result, after any gating.
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  bool gated() const { return gated_; }

 private:
  int outputs_;
  int inputs_;
  bool gated_;
};

/// A vector of weights in its device's own layout.
class Vector {
 public:
  virtual ~Vector() = default;
};

/// Called on the loading thread now and then. What it throws ends the load and is passed on.
using LoadProgress = std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)>;

/// Collects a model's weights, tells their cost, then loads them all in one pass.
/// A handle is usable once `load` has returned. It keeps its memory alive and must not outlive the device.
class WeightLoader {
 public:
  virtual ~WeightLoader() = default;

  /// `compute_type` is the model's 16-bit type. Throws CheckpointError for a shape that this device cannot run.
  virtual std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) = 0;
  virtual std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) = 0;

  /// The device memory that `load` will take. Nothing is allocated or read before then.
  virtual std::size_t device_bytes() const = 0;

  /// Loads these weights and those of `peers`, the loaders of other ranks' devices of the same kind and kernel path.
  /// Bytes that several want (the same source, at the same offset) are read once, and count once in the progress.
  virtual void load_with(std::span<WeightLoader* const> peers, const LoadProgress& progress) = 0;
  void load(const LoadProgress& progress) { load_with({}, progress); }
};

}  // namespace tailrace

#include "cpu/weights.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/read_ahead.h"
#include "cpu/adapters.h"
#include "device/common/quantized_view.h"

namespace tailrace::cpu {
namespace {

TensorPlace place_of(const StoredTensor& tensor) { return {tensor.source.get(), tensor.offset}; }

std::size_t whole_bytes(const StoredMatrix& stored) {
  std::size_t bytes = 0;
  for (const StoredTensor* tensor : {&stored.weight, &stored.zeros, &stored.scales})
    bytes += tensor->source ? tensor->bytes() : 0;
  return bytes;
}

std::size_t slice_bytes(const MatrixSlice& slice, int inputs) {
  const StoredMatrix& stored = *slice.stored;
  return ceil_div(whole_bytes(stored) * slice.outputs / stored.outputs * inputs, stored.inputs);
}

/// Adds up what is read, counting no tensor for more than it holds, since ranks repeat some.
class ByteTally {
 public:
  std::uint64_t total() const { return total_; }

  void add(const StoredTensor& tensor) { add(tensor, tensor.bytes(), tensor.bytes()); }
  void add(const MatrixSource& source) {
    for (const MatrixSlice& slice : source.slices) {
      add(slice.stored->weight, slice_bytes(slice, source.inputs()), whole_bytes(*slice.stored));
    }
  }

 private:
  void add(const StoredTensor& tensor, std::uint64_t bytes, std::uint64_t most) {
    std::uint64_t& counted = counted_[place_of(tensor)];
    const std::uint64_t gained = std::min(bytes, most - std::min(most, counted));
    counted += gained;
    total_ += gained;
  }

  std::map<TensorPlace, std::uint64_t> counted_;
  std::uint64_t total_ = 0;
};

class Loader final : public WeightLoader {
 public:
  Loader(MatrixFactory create_matrix, ThreadPool& pool) : create_matrix_(std::move(create_matrix)), pool_(pool) {}

  std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) override {
    return matrices_.emplace_back(create_matrix_(source, compute_type));
  }

  std::shared_ptr<const LoraSet> add_lora(const LoraParts& parts, DType compute_type) override {
    return cpu::add_lora(parts, compute_type, *this);
  }

  std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) override {
    return vectors_.emplace_back(tensor, std::make_shared<FloatVector>()).second;
  }

  std::size_t device_bytes() const override {
    std::size_t bytes = 0;
    for (const auto& matrix : matrices_) bytes += matrix->resident_bytes();
    for (const auto& [tensor, vector] : vectors_) bytes += tensor.elements() * sizeof(float);
    return bytes;
  }

  void load_with(std::span<WeightLoader* const> peers, const LoadProgress& progress) override {
    // One loader of all the weights, which takes the ranks' matrices in turns so that the files are read in order.
    Loader all = *this;
    all.matrices_.clear();
    std::vector<const Loader*> loaders = {this};
    std::size_t most_matrices = matrices_.size();
    for (const WeightLoader* peer : peers) {
      const Loader* loader = loaders.emplace_back(static_cast<const Loader*>(peer));
      all.vectors_.insert(all.vectors_.end(), loader->vectors_.begin(), loader->vectors_.end());
      most_matrices = std::max(most_matrices, loader->matrices_.size());
    }
    for (std::size_t index = 0; index < most_matrices; ++index) {
      for (const Loader* loader : loaders) {
        if (index < loader->matrices_.size()) all.matrices_.push_back(loader->matrices_[index]);
      }
    }
    all.read_weights(progress);
  }

 private:
  void read_weights(const LoadProgress& progress) {
    ByteTally in_all;
    for (const auto& matrix : matrices_) in_all.add(matrix->source());
    for (const auto& [tensor, vector] : vectors_) in_all.add(tensor);
    const auto report = [&](std::uint64_t bytes) {
      if (progress) progress(bytes, in_all.total());
    };
    // Weights that are used where they lie come in now, so that the first request does not wait for the disk.
    ByteTally read;
    std::vector<ByteRange> in_place;
    std::vector<Packable*> packed;
    for (const auto& matrix : matrices_) {
      if (matrix->packable() != nullptr) packed.push_back(matrix->packable());
      if (matrix->packable() != nullptr && !matrix->is_dense()) continue;
      std::ranges::copy(matrix->stored_ranges(), std::back_inserter(in_place));
      read.add(matrix->source());
    }
    read_ahead(std::move(in_place), [&](std::uint64_t bytes_read, std::uint64_t /*bytes_in_all*/) {
      report(std::min(bytes_read, read.total()));
    });
    FloatReader floats;
    for (const auto& [tensor, vector] : vectors_) {
      vector->values = floats.read(tensor);
      read.add(tensor);
      report(read.total());
    }
    for (const auto& matrix : matrices_) matrix->read_floats(floats);
    // A share may fall back, when the cache fails and packing starts again.
    double furthest = 0;
    provide_packed(packed, pool_, [&](double share) {
      furthest = std::max(furthest, share);
      report(read.total() + static_cast<std::uint64_t>(furthest * static_cast<double>(in_all.total() - read.total())));
    });
    report(in_all.total());
  }

  MatrixFactory create_matrix_;
  ThreadPool& pool_;
  std::vector<std::shared_ptr<MappedMatrix>> matrices_;
  std::vector<std::pair<StoredTensor, std::shared_ptr<FloatVector>>> vectors_;
};

}  // namespace

const std::vector<float>& FloatReader::read(const StoredTensor& tensor) {
  std::vector<float>& values = known_[place_of(tensor)];
  if (values.size() == tensor.elements()) return values;
  std::vector<std::byte> bytes(tensor.bytes());
  tensor.source->read(tensor.offset, bytes);
  values.resize(tensor.elements());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = load_float(bytes.data(), tensor.type, i);
  return values;
}

std::size_t MappedMatrix::stored_bytes() const {
  std::size_t bytes = 0;
  for (const MatrixSlice& slice : slices()) bytes += slice_bytes(slice, inputs());
  return bytes;
}

std::vector<ByteRange> MappedMatrix::stored_ranges() const {
  std::vector<ByteRange> ranges;
  for (const MatrixSlice& slice : slices()) {
    const StoredMatrix& stored = *slice.stored;
    const std::uint64_t row_bytes = stored.weight.bytes() / stored.outputs;
    for (const StoredTensor* tensor : {&stored.weight, &stored.zeros, &stored.scales}) {
      if (tensor == &stored.weight && !is_4_bit()) {
        ranges.push_back(
            {tensor->source.get(), tensor->offset + row_bytes * slice.first_output, row_bytes * slice.outputs});
      } else if (tensor->source) {
        ranges.push_back({tensor->source.get(), tensor->offset, tensor->bytes()});
      }
    }
  }
  return ranges;
}

void MappedMatrix::read_floats(FloatReader& floats) {
  biases_.clear();
  for (const MatrixSlice& slice : slices()) {
    const StoredMatrix& stored = *slice.stored;
    if (stored.bias && source_.biased) {
      const auto first = floats.read(*stored.bias).begin() + slice.first_output;
      biases_.insert(biases_.end(), first, first + slice.outputs);
    } else {
      biases_.resize(biases_.size() + slice.outputs);
    }
  }
}

MappedMatrix::Place MappedMatrix::locate(int stacked_output) const {
  Place place{0, stacked_output};
  while (place.output >= slices()[place.slice].outputs) place.output -= slices()[place.slice++].outputs;
  return place;
}

void MappedMatrix::read_weights(int stacked_output, float* weights) const {
  const auto [index, output] = locate(stacked_output);
  read_stored_weights(slices()[index], output, source_.first_input, {weights, static_cast<std::size_t>(inputs())});
}

std::unique_ptr<WeightLoader> create_loader(MatrixFactory create_matrix, ThreadPool& pool) {
  return std::make_unique<Loader>(std::move(create_matrix), pool);
}

}  // namespace tailrace::cpu

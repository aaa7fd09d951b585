#include "cpu/weights.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/half.h"

namespace tailrace::cpu {
namespace {

std::vector<float> read_floats(const StoredTensor& tensor, std::size_t first, std::size_t count) {
  std::vector<std::byte> bytes(count * size_of(tensor.type));
  tensor.source->read(tensor.offset + first * size_of(tensor.type), bytes);
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = load_float(bytes.data(), tensor.type, i);
  return values;
}

std::size_t slice_bytes(const MatrixSlice& slice) {
  const StoredMatrix& stored = *slice.stored;
  std::size_t bytes = stored.weight.bytes();
  if (stored.format == WeightFormat::awq) bytes += stored.zeros.bytes() + stored.scales.bytes();
  return bytes * slice.outputs / stored.outputs;
}

/// Brings mapped bytes in now, so that the first request does not wait for the disk.
void touch_pages(const std::byte* start, std::size_t bytes, ThreadPool& pool) {
  constexpr std::size_t kPage = 4096;
  constexpr std::size_t kTaskBytes = std::size_t{4} << 20U;
  pool.for_each(static_cast<int>(ceil_div(bytes, kTaskBytes)), [&](int task, int /*thread*/) {
    const volatile std::byte* pages = start;
    const std::size_t end = std::min(bytes, (task + 1) * kTaskBytes);
    for (std::size_t offset = task * kTaskBytes; offset < end; offset += kPage) {
      [[maybe_unused]] const std::byte touched = pages[offset];
    }
  });
}

class Loader final : public WeightLoader {
 public:
  Loader(MatrixFactory create_matrix, ThreadPool& pool) : create_matrix_(std::move(create_matrix)), pool_(pool) {}

  std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType /*compute_type*/) override {
    return matrices_.emplace_back(create_matrix_(source));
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

  void load_with(std::span<WeightLoader* const> /*peers*/, const LoadProgress& progress) override {
    std::uint64_t in_all = 0;
    for (const auto& matrix : matrices_) in_all += matrix->stored_bytes();
    for (const auto& [tensor, vector] : vectors_) in_all += tensor.bytes();
    std::uint64_t read = 0;
    const auto report = [&](std::uint64_t bytes) {
      read += bytes;
      if (progress) progress(read, in_all);
    };
    for (const auto& [tensor, vector] : vectors_) {
      vector->values = read_floats(tensor, 0, tensor.elements());
      report(tensor.bytes());
    }
    for (const auto& matrix : matrices_) {
      matrix->load(pool_);
      report(matrix->stored_bytes());
    }
  }

 private:
  MatrixFactory create_matrix_;
  ThreadPool& pool_;
  std::vector<std::shared_ptr<MappedMatrix>> matrices_;
  std::vector<std::pair<StoredTensor, std::shared_ptr<FloatVector>>> vectors_;
};

const std::byte* mapped_bytes(const StoredTensor& tensor) { return tensor.source->map().data() + tensor.offset; }

}  // namespace

AwqView::AwqView(const MatrixSlice& slice)
    : weight_(mapped_bytes(slice.stored->weight)),
      zeros_(mapped_bytes(slice.stored->zeros)),
      scales_(mapped_bytes(slice.stored->scales)),
      scale_type_(slice.stored->scales.type),
      stored_outputs_(slice.stored->outputs),
      first_output_(slice.first_output) {}

float AwqView::scale(int group, int output) const { return load_float(scales_, scale_type_, index(group, output)); }

const std::byte* dense_row(const MatrixSlice& slice, int output) {
  const StoredMatrix& stored = *slice.stored;
  return mapped_bytes(stored.weight) + size_of(stored.weight.type) * stored.inputs * (slice.first_output + output);
}

std::size_t MappedMatrix::stored_bytes() const {
  std::size_t bytes = 0;
  for (const MatrixSlice& slice : slices()) bytes += slice_bytes(slice);
  return bytes;
}

void MappedMatrix::load(ThreadPool& pool) {
  biases_.clear();
  for (const MatrixSlice& slice : slices()) {
    const StoredMatrix& stored = *slice.stored;
    const std::vector<float> biases =
        stored.bias ? read_floats(*stored.bias, slice.first_output, slice.outputs) : std::vector<float>(slice.outputs);
    biases_.insert(biases_.end(), biases.begin(), biases.end());
    if (stored.format == WeightFormat::dense) {
      touch_pages(dense_row(slice, 0), slice_bytes(slice), pool);
    } else {
      touch_pages(mapped_bytes(stored.weight), stored.weight.bytes(), pool);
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
  const MatrixSlice& slice = slices()[index];
  const StoredMatrix& stored = *slice.stored;
  if (stored.format == WeightFormat::dense) {
    const std::byte* row = dense_row(slice, output);
    for (int input = 0; input < stored.inputs; ++input) weights[input] = load_float(row, stored.weight.type, input);
    return;
  }
  const AwqView awq(slice);
  for (int group = 0; group < stored.inputs / stored.group_size; ++group) {
    const int zero = awq.zero(group, output);
    const float scale = awq.scale(group, output);
    for (int input = group * stored.group_size; input < (group + 1) * stored.group_size; ++input) {
      weights[input] = static_cast<float>(awq.value(input, output) - zero) * scale;
    }
  }
}

std::unique_ptr<WeightLoader> create_loader(MatrixFactory create_matrix, ThreadPool& pool) {
  return std::make_unique<Loader>(std::move(create_matrix), pool);
}

}  // namespace tailrace::cpu

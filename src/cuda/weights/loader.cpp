#include "cuda/weights/loader.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/runtime.h"
#include "cuda/weights/repack.h"
#include "cuda/weights/transfer.h"

namespace tailrace::cuda {
namespace {

/// Cuts a tensor of `rows` rows into transfers of a multiple of `row_multiple` rows.
void add_transfers(const StoredTensor& tensor, int rows, int row_multiple,
                   const std::function<void(const StagedRows&, cudaStream_t)>& consume,
                   std::vector<Transfer>& transfers) {
  const std::size_t row_bytes = tensor.bytes() / rows;
  const auto width = static_cast<int>(tensor.elements() / rows);
  const int rows_each = std::max(1, static_cast<int>(kTransferBytes / row_bytes) / row_multiple) * row_multiple;
  for (int first = 0; first < rows; first += rows_each) {
    const StagedRows part{nullptr, tensor.type, first, std::min(rows_each, rows - first), width};
    transfers.push_back({tensor.source.get(), tensor.offset + first * row_bytes, part.count * row_bytes,
                         [part, consume](const std::byte* staged, cudaStream_t stream) {
                           StagedRows arrived = part;
                           arrived.data = staged;
                           consume(arrived, stream);
                         }});
  }
}

void add_transfers(const StoredMatrix& stored, const std::vector<Placement>& placements,
                   std::vector<Transfer>& transfers) {
  const auto add = [&](const StoredTensor& tensor, int rows, int row_multiple, Repack repack) {
    const auto consume = [&placements, repack](const StagedRows& staged, cudaStream_t stream) {
      for (const Placement& placement : placements) repack(staged, placement, stream);
    };
    add_transfers(tensor, rows, row_multiple, consume, transfers);
  };
  if (stored.format == WeightFormat::awq) {
    add(stored.weight, stored.inputs, kStepInputs, repack_awq_weights);
    add(stored.zeros, stored.inputs / stored.group_size, 1, repack_awq_zeros);
    add(stored.scales, stored.inputs / stored.group_size, 1, repack_awq_scales);
  } else {
    add(stored.weight, stored.outputs, 1, repack_dense);
  }
  if (stored.bias) add(*stored.bias, stored.outputs, 1, repack_bias);
}

class CardLoader final : public WeightLoader {
 public:
  explicit CardLoader(int card) : card_(card) {}

  std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) override {
    const StoredMatrix& first = *source.slices.front().stored;
    auto matrix = std::make_shared<CardMatrix>(source);
    matrix->packed = {.compute_type = compute_type,
                      .gated = source.gated,
                      .outputs = source.stacked_outputs(),
                      .inputs = round_up(first.inputs, 8),
                      .group_size = first.format == WeightFormat::dense ? 0 : first.group_size};
    matrices_.emplace_back(matrix, source);
    return matrix;
  }

  std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) override {
    return vectors_.emplace_back(std::make_shared<CardVector>(), tensor).first;
  }

  std::size_t device_bytes() const override { return lay_out(nullptr); }

  void load(const LoadProgress& progress) override {
    check(cudaSetDevice(card_), "selecting the card");
    const std::size_t bytes = device_bytes();
    const Buffer memory = allocate_on_card(bytes);
    lay_out(memory);
    const OwnedStream stream = create_stream();
    check(cudaMemsetAsync(memory.get(), 0, bytes, stream.get()), "clearing the weights' padding");
    check(cudaStreamSynchronize(stream.get()), "clearing the weights' padding");

    std::map<const StoredMatrix*, std::vector<Placement>> placements;
    for (const auto& [matrix, source] : matrices_) {
      int stacked = 0;
      for (const MatrixSlice& slice : source.slices) {
        placements[slice.stored.get()].push_back({matrix->packed, slice.first_output, stacked, slice.outputs});
        stacked += slice.outputs;
      }
    }
    std::vector<Transfer> transfers;
    for (const auto& [stored, uses] : placements) add_transfers(*stored, uses, transfers);
    for (const auto& [vector, tensor] : vectors_) {
      const auto consume = [values = vector->values](const StagedRows& staged, cudaStream_t on) {
        widen_vector(staged, values, on);
      };
      add_transfers(tensor, static_cast<int>(tensor.elements()), 1, consume, transfers);
    }
    run_transfers(card_, std::move(transfers), progress);
    matrices_.clear();
    vectors_.clear();
  }

 private:
  /// Points every handle into `memory`, which may be null, and returns the bytes that they take.
  std::size_t lay_out(const Buffer& memory) const {
    Carver carver(memory.get());
    for (const auto& [matrix, source] : matrices_) {
      PackedMatrix& packed = matrix->packed;
      packed.weights = carver.take<std::byte>(packed.weight_bytes());
      if (std::ranges::any_of(source.slices, [](const MatrixSlice& slice) { return slice.stored->bias.has_value(); })) {
        packed.bias = carver.take<float>(packed.padded_outputs());
      }
      matrix->memory = memory;
    }
    for (const auto& [vector, tensor] : vectors_) {
      vector->values = carver.take<float>(tensor.elements());
      vector->memory = memory;
    }
    return carver.bytes();
  }

  int card_;
  std::vector<std::pair<std::shared_ptr<CardMatrix>, MatrixSource>> matrices_;
  std::vector<std::pair<std::shared_ptr<CardVector>, StoredTensor>> vectors_;
};

}  // namespace

std::unique_ptr<WeightLoader> create_card_loader(int card) { return std::make_unique<CardLoader>(card); }

}  // namespace tailrace::cuda

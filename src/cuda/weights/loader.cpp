#include "cuda/weights/loader.h"

#include <algorithm>
#include <utility>

#include "cuda/runtime.h"
#include "cuda/shapes.h"
#include "cuda/weights/repack.h"
#include "cuda/weights/transfer.h"

namespace tailrace::cuda {
namespace {

using Consume = std::function<void(const StagedRows&, cudaStream_t)>;

/// Rows `first` to `end` of a tensor.
struct RowRange {
  int first = 0;
  int end = 0;
};

/// Lists one card's transfers.
struct TransferList {
  int card;
  std::vector<Transfer>& transfers;

  /// A tensor is always cut at the same multiples of `row_multiple` rows, so that ranks which share rows share reads.
  void add(const StoredTensor& tensor, int rows, int row_multiple, const RowRange& wanted,
           const Consume& consume) const {
    const std::size_t row_bytes = tensor.bytes() / rows;
    const auto width = static_cast<int>(tensor.elements() / rows);
    const int rows_each = std::max(1, static_cast<int>(kTransferBytes / row_bytes) / row_multiple) * row_multiple;
    for (int first = wanted.first / rows_each * rows_each; first < wanted.end; first += rows_each) {
      const StagedRows part{nullptr, tensor.type, first, std::min(rows_each, rows - first), width};
      transfers.push_back({tensor.source.get(), tensor.offset + first * row_bytes, part.count * row_bytes, card,
                           [part, consume](const std::byte* staged, cudaStream_t stream) {
                             StagedRows arrived = part;
                             arrived.data = staged;
                             consume(arrived, stream);
                           }});
    }
  }

  void add(const StoredMatrix& stored, const Placement& placement) const {
    const auto by = [&](Repack repack) {
      return [placement, repack](const StagedRows& staged, cudaStream_t stream) { repack(staged, placement, stream); };
    };
    const RowRange outputs{placement.first_stored, placement.first_stored + placement.count};
    if (stored.format != WeightFormat::dense) {
      const RowRange inputs{placement.first_input, placement.first_input + placement.inputs};
      const RowRange groups{inputs.first / stored.group_size, ceil_div(inputs.end, stored.group_size)};
      const bool is_awq = stored.format == WeightFormat::awq;
      const int row_inputs = is_awq ? 1 : kGptqRowInputs;
      add(stored.weight, stored.inputs / row_inputs, kStepInputs / row_inputs,
          {inputs.first / row_inputs, inputs.end / row_inputs}, by(is_awq ? repack_awq_weights : repack_gptq_weights));
      add(stored.zeros, stored.inputs / stored.group_size, 1, groups,
          by(is_awq ? repack_awq_zeros : repack_gptq_zeros));
      add(stored.scales, stored.inputs / stored.group_size, 1, groups, by(repack_scales));
    } else {
      add(stored.weight, stored.outputs, 1, outputs, by(repack_dense));
    }
    if (stored.bias && placement.matrix.bias != nullptr) add(*stored.bias, stored.outputs, 1, outputs, by(repack_bias));
  }
};

class CardLoader final : public WeightLoader {
 public:
  explicit CardLoader(int card) : card_(card) {}

  std::shared_ptr<const Matrix> add_matrix(const MatrixSource& source, DType compute_type) override {
    auto matrix = std::make_shared<CardMatrix>(source);
    matrix->packed = packed_shape(source, compute_type);
    matrices_.emplace_back(matrix, source);
    return matrix;
  }

  std::shared_ptr<const Vector> add_vector(const StoredTensor& tensor) override {
    return vectors_.emplace_back(std::make_shared<CardVector>(), tensor).first;
  }

  std::size_t device_bytes() const override { return lay_out(nullptr); }

  void load_with(std::span<WeightLoader* const> peers, const LoadProgress& progress) override {
    std::vector<Transfer> transfers;
    prepare(transfers);
    for (WeightLoader* peer : peers) static_cast<CardLoader*>(peer)->prepare(transfers);
    run_transfers(std::move(transfers), progress);
  }

 private:
  /// Allocates the weights, and lists what will fill them.
  void prepare(std::vector<Transfer>& transfers) const {
    check(cudaSetDevice(card_), "selecting the card");
    const std::size_t bytes = device_bytes();
    const Buffer memory = allocate_on_card(bytes);
    lay_out(memory);
    const OwnedStream stream = create_stream();
    check(cudaMemsetAsync(memory.get(), 0, bytes, stream.get()), "clearing the weights' padding");
    check(cudaStreamSynchronize(stream.get()), "clearing the weights' padding");

    const TransferList list{card_, transfers};
    for (const auto& [matrix, source] : matrices_) {
      int stacked = 0;
      for (const MatrixSlice& slice : source.slices) {
        list.add(*slice.stored, {matrix->packed, slice.first_output, stacked, slice.outputs, source.first_input,
                                 source.inputs(), slice.stored->group_size, slice.stored->zero_offset});
        stacked += slice.outputs;
      }
    }
    for (const auto& [vector, tensor] : vectors_) {
      const auto size = static_cast<int>(tensor.elements());
      list.add(tensor, size, 1, {0, size}, [values = vector->values](const StagedRows& staged, cudaStream_t on) {
        widen_vector(staged, values, on);
      });
    }
  }

  /// Points every handle into `memory`, which may be null, and returns the bytes that they take.
  std::size_t lay_out(const Buffer& memory) const {
    Carver carver(memory.get());
    for (const auto& [matrix, source] : matrices_) {
      PackedMatrix& packed = matrix->packed;
      packed.weights = carver.take<std::byte>(packed.weight_bytes());
      if (has_bias(source)) packed.bias = carver.take<float>(packed.padded_outputs());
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

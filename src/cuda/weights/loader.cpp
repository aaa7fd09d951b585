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
    // For a tensor whose rows each cover `span` outputs.
    const auto by_outputs = [&](const StoredTensor& tensor, int span, Repack repack) {
      const RowRange rows{placement.first_stored / span, ceil_div(placement.first_stored + placement.count, span)};
      if (tensor.source) add(tensor, ceil_div(stored.outputs, span), 1, rows, by(repack));
    };
    if (has_output_rows(stored.format)) {
      const Repack of_quantized = placement.matrix.fp8 ? repack_fp8_weights : repack_int4_weights;
      by_outputs(stored.weight, 1, placement.matrix.quantized() ? of_quantized : repack_dense);
      by_outputs(stored.zeros, 8, repack_zeros);
      by_outputs(stored.scales, placement.scale_outputs, repack_scales);
    } else {
      const RowRange inputs{placement.first_input, placement.first_input + placement.inputs};
      const bool is_awq = stored.format == WeightFormat::awq;
      const int row_inputs = is_awq ? 1 : kGptqRowInputs;
      add(stored.weight, stored.inputs / row_inputs, kStepInputs / row_inputs,
          {inputs.first / row_inputs, inputs.end / row_inputs}, by(is_awq ? repack_awq_weights : repack_gptq_weights));
      const int span = placement.scale_inputs;
      const int groups = ceil_div(stored.inputs, span);
      const RowRange wanted =
          stored.input_groups ? RowRange{0, groups} : RowRange{inputs.first / span, ceil_div(inputs.end, span)};
      add(stored.zeros, groups, 1, wanted, by(repack_zeros));
      add(stored.scales, groups, 1, wanted, by(repack_scales));
    }
    if (stored.bias && placement.matrix.bias != nullptr) by_outputs(*stored.bias, 1, repack_bias);
  }

  void add(const MatrixSource& source, const PackedMatrix& packed) const {
    const std::int32_t* stored_groups = packed.input_order != nullptr ? packed.input_order + packed.inputs : nullptr;
    int stacked = 0;
    for (const MatrixSlice& slice : source.slices) {
      const StoredMatrix& stored = *slice.stored;
      add(stored, {.matrix = packed,
                   .first_stored = slice.first_output,
                   .first_stacked = stacked,
                   .count = slice.outputs,
                   .first_input = source.first_input,
                   .inputs = source.inputs(),
                   .format = stored.format,
                   .scale_outputs = std::max(stored.scale_outputs, 1),
                   .scale_inputs = stored_group_size(stored),
                   .zero_offset = stored.zero_offset,
                   .is_symmetric = !stored.zeros.source,
                   .stored_groups = stored_groups});
      stacked += slice.outputs;
      if (stored_groups != nullptr) stored_groups += packed.inputs / packed.group_size;
    }
  }
};

/// Fills the words that `order_words` counts.
void upload_order(const MatrixSource& source, const PackedMatrix& packed, cudaStream_t stream) {
  const InputOrder order(source);
  std::vector<std::int32_t> words = order.columns();
  for (std::size_t slice = 0; slice < source.slices.size(); ++slice) {
    for (int group = 0; group < order.groups(); ++group) words.push_back(order.stored_group(slice, group));
  }
  // A copy from pageable memory has read its source when it returns.
  check(
      cudaMemcpyAsync(packed.input_order, words.data(), words.size() * sizeof words[0], cudaMemcpyHostToDevice, stream),
      "copying the order of a matrix's inputs");
}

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
    for (const auto& [matrix, source] : matrices_) {
      if (is_scattered(source)) upload_order(source, matrix->packed, stream.get());
    }
    check(cudaStreamSynchronize(stream.get()), "clearing the weights' padding");

    const TransferList list{card_, transfers};
    for (const auto& [matrix, source] : matrices_) list.add(source, matrix->packed);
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
      if (is_scattered(source)) packed.input_order = carver.take<std::int32_t>(order_words(source, packed));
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

#include "cuda/weights/loader.h"

#include <algorithm>
#include <utility>

#include "base/given_source.h"
#include "cuda/runtime.h"
#include "cuda/sizes/weights.h"
#include "cuda/weights/memory.h"
#include "cuda/weights/repack.h"
#include "cuda/weights/transfer.h"
#include "device/common/input_order.h"

namespace tailrace::cuda {
namespace {

using Consume = std::function<void(const StagedRows&, cudaStream_t)>;

/// Rows `first` to `end` of a tensor.
struct RowRange {
  int first = 0;
  int end = 0;
};

/// Lists one GPU's transfers.
struct TransferList {
  int gpu;
  std::vector<Transfer>& transfers;

  /// A tensor is always split at the same multiples of `row_multiple` rows, so that ranks which share rows share reads.
  void add(const StoredTensor& tensor, int rows, int row_multiple, const RowRange& wanted,
           const Consume& consume) const {
    if (dynamic_cast<const AbsentSource*>(tensor.source.get()) != nullptr) return;
    const std::size_t row_bytes = tensor.bytes() / rows;
    const auto width = static_cast<int>(tensor.elements() / rows);
    const int rows_each = std::max(1, static_cast<int>(kTransferBytes / row_bytes) / row_multiple) * row_multiple;
    for (int first = wanted.first / rows_each * rows_each; first < wanted.end; first += rows_each) {
      const StagedRows part{nullptr, tensor.type, first, std::min(rows_each, rows - first), width};
      transfers.push_back({tensor.source.get(), tensor.offset + first * row_bytes, part.count * row_bytes, gpu,
                           [part, consume](const std::byte* staged, cudaStream_t stream) {
                             StagedRows arrived = part;
                             arrived.data = staged;
                             consume(arrived, stream);
                           }});
    }
  }

  void add(const StoredMatrix& stored, const SliceLayout& layout) const {
    const auto by = [&](Repack repack) {
      return [layout, repack](const StagedRows& staged, cudaStream_t stream) { repack(staged, layout, stream); };
    };
    // For a tensor whose rows each cover `span` outputs.
    const auto by_outputs = [&](const StoredTensor& tensor, int span, Repack repack) {
      const RowRange rows{layout.first_stored / span, ceil_div(layout.first_stored + layout.count, span)};
      if (tensor.source) add(tensor, ceil_div(stored.outputs, span), 1, rows, by(repack));
    };
    if (layout.matrix.fp4) {
      by_outputs(stored.weight, 1, repack_fp4_weights);
      by_outputs(stored.scales, 1, repack_fp4_scales);
    } else if (has_output_rows(stored.format)) {
      const Repack of_quantized = layout.matrix.has_bytes() ? repack_byte_weights : repack_int4_weights;
      by_outputs(stored.weight, 1, layout.matrix.quantized() ? of_quantized : repack_dense);
      by_outputs(stored.zeros, 8, repack_zeros);
      by_outputs(stored.scales, layout.scale_outputs, repack_scales);
    } else {
      const RowRange inputs{layout.first_input, layout.first_input + layout.inputs};
      const bool is_awq = stored.format == WeightFormat::awq;
      const int row_inputs = is_awq ? 1 : kGptqRowInputs;
      add(stored.weight, stored.inputs / row_inputs, kStepInputs / row_inputs,
          {inputs.first / row_inputs, inputs.end / row_inputs}, by(is_awq ? repack_awq_weights : repack_gptq_weights));
      const int span = layout.scale_inputs;
      const int groups = ceil_div(stored.inputs, span);
      const RowRange wanted =
          stored.input_groups ? RowRange{0, groups} : RowRange{inputs.first / span, ceil_div(inputs.end, span)};
      add(stored.zeros, groups, 1, wanted, by(repack_zeros));
      add(stored.scales, groups, 1, wanted, by(repack_scales));
    }
    if (stored.bias && layout.matrix.bias != nullptr) by_outputs(*stored.bias, 1, repack_bias);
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
                   .global_scale = stored.global_scale,
                   .is_symmetric = !stored.zeros.source,
                   .stored_groups = stored_groups});
      stacked += slice.outputs;
      if (stored_groups != nullptr) stored_groups += packed.inputs / packed.group_size;
    }
  }
};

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

class GpuLoader final : public WeightLoader, public GpuWeightList, public ReusingLoader {
 public:
  explicit GpuLoader(int gpu) : memory_(gpu) {}

  void reuse(const WeightMemory& earlier, Reread reread) override {
    const auto& blocks = static_cast<const GpuWeightMemory&>(earlier).blocks;
    memory_.blocks[0] = blocks[0];
    if (!reread.new_adapters) memory_.blocks[1] = blocks[1];
    reread_ = reread;
  }

  std::unique_ptr<WeightMemory> take_memory() override { return std::make_unique<GpuWeightMemory>(memory_); }

  void load_with(std::span<WeightLoader* const> peers, const LoadProgress& progress) override {
    std::vector<Transfer> transfers;
    std::vector<WeightBlock*> empty_blocks;
    try {
      for (const bool of_lora : {false, true}) {
        prepare(of_lora, transfers, empty_blocks);
        for (WeightLoader* peer : peers) static_cast<GpuLoader*>(peer)->prepare(of_lora, transfers, empty_blocks);
      }
      if (!transfers.empty()) run_transfers(std::move(transfers), progress);
    } catch (...) {
      // Else a later load would take them for whole.
      for (WeightBlock* block : empty_blocks) block->leave(false);
      throw;
    }
  }

 private:
  /// Allocates the weights, and lists what will fill them.
  void prepare(bool of_lora, std::vector<Transfer>& transfers, std::vector<WeightBlock*>& empty_blocks) const {
    check(cudaSetDevice(memory_.gpu), "selecting the GPU");
    WeightBlock& block = *memory_.blocks[of_lora ? 1 : 0];
    const bool has_values = block.bring_in(lay_out(nullptr, of_lora));
    if (!has_values) empty_blocks.push_back(&block);
    lay_out(block.memory(), of_lora);
    if (has_values && !(of_lora ? reread_.adapters : reread_.model)) return;
    const OwnedStream stream = create_stream();
    for (const auto& [matrix, source] : matrices(of_lora)) {
      if (is_scattered(source)) upload_order(source, matrix->packed, stream.get());
    }
    check(cudaStreamSynchronize(stream.get()), "copying the order of a matrix's inputs");

    const TransferList list{memory_.gpu, transfers};
    for (const auto& [matrix, source] : matrices(of_lora)) list.add(source, matrix->packed);
    if (of_lora) return;
    for (const auto& [vector, tensor] : vectors()) {
      const auto size = static_cast<int>(tensor.elements());
      list.add(tensor, size, 1, {0, size}, [values = vector->values](const StagedRows& staged, cudaStream_t on) {
        widen_vector(staged, values, on);
      });
    }
  }

  GpuWeightMemory memory_;
  Reread reread_;
};

}  // namespace

std::unique_ptr<WeightLoader> create_gpu_loader(int gpu) { return std::make_unique<GpuLoader>(gpu); }

}  // namespace tailrace::cuda

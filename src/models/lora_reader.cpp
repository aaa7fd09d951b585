#include "models/lora_reader.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <string_view>
#include <utility>

#include "base/text.h"
#include "checkpoint/peft_config.h"
#include "device/adapters.h"
#include "layers/lora_spec.h"

namespace tailrace {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kReduceSuffix = ".lora_A.weight";
constexpr std::string_view kExpandSuffix = ".lora_B.weight";
constexpr const char* kCheckBase = "Check that the adapter was trained on this model";

/// A module's name in two: what holds the decoder, as ".model.", and the rest, as "layers.0.mlp.up_proj".
std::pair<std::string, std::string> split_at_layers(const std::string& module) {
  const std::string dotted = "." + module;
  const std::size_t end = dotted.find(".layers.");
  if (end == std::string::npos) return {dotted + ".", ""};
  return {dotted.substr(0, end + 1), dotted.substr(end + 1)};
}

/// The linear layers that may have adapters.
class Targets {
 public:
  explicit Targets(const DecoderSpec& decoder) : layers_(decoder.layers.size()) {
    for (const LayerSpec& layer : decoder.layers) {
      for (const MatrixSource* matrix :
           {&layer.attention.qkv, &layer.attention.output, &layer.mlp.gate_up, &layer.mlp.down}) {
        for (const MatrixSlice& slice : matrix->slices) add(*slice.stored);
      }
    }
  }

  /// Null if PEFT's `module` is none of them.
  const StoredMatrix* find(const std::string& module) const {
    const auto [holder, rest] = split_at_layers(module);
    for (std::size_t dot = 0; dot + 1 < holder.size();) {
      const std::size_t next = holder.find('.', dot + 1);
      if (holders_.find(holder.substr(dot, next + 1 - dot)) == std::string::npos) return nullptr;
      dot = next;
    }
    const auto found = matrices_.find(rest);
    return found == matrices_.end() ? nullptr : found->second;
  }

  std::string description() const { return concat(join(kinds_), " in layers 0 to ", layers_ - 1); }

 private:
  void add(const StoredMatrix& matrix) {
    const auto [holder, rest] = split_at_layers(module_name(matrix));
    if (matrices_.empty()) holders_ += holder;
    matrices_[rest] = &matrix;
    kinds_.insert(rest.substr(rest.rfind('.') + 1));
  }

  std::size_t layers_;
  /// A vision model's decoder is nested differently by its files, by each release of transformers, and by trainers that
  /// wrap the decoder alone. So these words may come in any order; a tower's name is not among them.
  std::string holders_ = ".base_model.model.language_model.";
  std::map<std::string, const StoredMatrix*> matrices_;
  std::set<std::string> kinds_;
};

class LoraReader {
 public:
  LoraReader(const std::filesystem::path& folder, const Targets& targets)
      : config_(folder), tensors_(read_adapter_tensors(folder)), targets_(targets) {}

  std::map<std::string, LoraPair> read() {
    std::map<std::string, LoraPair> pairs;
    for (const StoredTensor& tensor : tensors_.all()) {
      const std::string_view name = tensor.name;
      const bool reduces = name.ends_with(kReduceSuffix);
      if ((!reduces && !name.ends_with(kExpandSuffix)) || name.size() > kLongestModuleName) {
        throw tensor_error(tensor, concat("is not a linear layer's lora_A or lora_B. ", kAdaptersRun));
      }
      const std::string stem(name.substr(0, name.size() - kReduceSuffix.size()));
      if (const std::string other = concat(stem, reduces ? kExpandSuffix : kReduceSuffix); !tensors_.contains(other)) {
        throw tensor_error(tensor, concat("lacks its other half, `", other, "`. Save the adapter again"));
      }
      if (!reduces) continue;
      const StoredMatrix& base = base_of(tensor, stem);
      if (!pairs.emplace(module_name(base), read_pair(stem, base)).second) {
        throw tensor_error(tensor, concat("is the second for `", module_name(base), "`. Save one adapter a folder"));
      }
    }
    return pairs;
  }

 private:
  const StoredMatrix& base_of(const StoredTensor& tensor, const std::string& stem) const {
    if (const StoredMatrix* base = targets_.find(stem)) return *base;
    throw tensor_error(tensor, concat("adapts none of this decoder's ", targets_.description(), ". ", kCheckBase,
                                      ". If so, it adapts embeddings, a head, a tower or experts: ", kAdaptersRun));
  }

  LoraPair read_pair(const std::string& stem, const StoredMatrix& base) {
    const std::string module = stem.substr(stem.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0);
    const Extent rank = config_.rank(module);
    const auto take = [&](std::string_view suffix, int outputs, int inputs) {
      const auto matrix = std::make_shared<StoredMatrix>();
      matrix->outputs = outputs;
      matrix->inputs = inputs;
      const StoredTensor& weight = matrix->weight = tensors_.take(concat(stem, suffix), DType::f32);
      if (weight.shape != Shape{outputs, inputs}) {
        throw tensor_error(
            weight, concat("has shape ", describe(weight.shape), ", but should be ", describe({outputs, inputs}),
                           ", since `", rank.formula, "` is ", rank.size, " and the model's `", module_name(base),
                           "` is ", describe({base.outputs, base.inputs}), ". ", kCheckBase));
      }
      if (rank.size <= kMaxLoraRank) return matrix;
      throw tensor_error(weight, concat("has rank ", rank.size, ", and the most is ", kMaxLoraRank,
                                        ". Merge the adapter into its base model with PEFT's merge_and_unload"));
    };
    return {take(kReduceSuffix, rank.size, base.inputs), take(kExpandSuffix, base.outputs, rank.size),
            config_.scale(module)};
  }

  PeftConfig config_;
  TensorSet tensors_;
  const Targets& targets_;
};

Lora read_lora(const std::string& name, const std::string& folder, const Targets& targets) {
  if (name.empty()) throw InvalidArgumentError(concat("The adapter in ", folder, " has an empty name. Give it one."));
  try {
    Lora lora{name, LoraReader(folder, targets).read()};
    if (lora.pairs.empty()) throw CheckpointError(concat(folder, " holds no tensors. Save the adapter again."));
    return lora;
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat("Cannot use the adapter '", name, "'. ", error.what()));
  }
}

}  // namespace

std::shared_ptr<const LoraSpec> read_loras(const std::map<std::string, std::string>& folders,
                                           const DecoderSpec& decoder) {
  if (folders.empty()) return nullptr;
  if (folders.size() > kMaxLoras) {
    throw InvalidArgumentError(concat("adapters lists ", folders.size(), ". List ", kMaxLoras, " at most."));
  }
  if (decoder.largest_adapter_rank() > 0) {
    throw CheckpointError(concat("Cannot use the adapter '", folders.begin()->first,
                                 "': this model's linears already have Partial LoRA for images. Merge the adapter into "
                                 "the model with PEFT's merge_and_unload, or set language_model_only."));
  }
  const Targets targets(decoder);
  const auto spec = std::make_shared<LoraSpec>();
  for (const auto& [name, folder] : folders) spec->adapters.push_back(read_lora(name, folder, targets));
  return spec;
}

}  // namespace tailrace

#include "models/readers/lora.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>
#include <string_view>
#include <utility>

#include "base/half.h"
#include "base/text.h"
#include "checkpoint/peft_config.h"
#include "checkpoint/wrappers.h"
#include "device/adapters.h"

namespace tailrace {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kLoraASuffix = ".lora_A.weight";
constexpr std::string_view kLoraBSuffix = ".lora_B.weight";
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
  explicit Targets(const DecoderSpec& decoder)
      : layers_(decoder.layers.size()),
        embeddings_(decoder.embeddings.slices.front().stored->weight),
        head_(decoder.head.slices.empty() ? embeddings_ : decoder.head.slices.front().stored->weight) {
    for (const SublayerSpec* sublayer : decoder.sublayers()) {
      if (std::holds_alternative<ExpertsSpec>(sublayer->body)) continue;
      const auto* latent = std::get_if<LatentAttentionSpec>(&sublayer->body);
      sublayer->visit_matrices([&](const MatrixSource& matrix) {
        if (latent != nullptr && &matrix == &latent->expansion) return;
        for (const MatrixSlice& slice : matrix.slices) add(*slice.stored);
      });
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

  /// The embeddings or the head, if `name` is either's. Otherwise null.
  const StoredTensor* find_table(const std::string& name) const {
    const auto is_any = [dotted = "." + name](std::initializer_list<const char*> modules) {
      return std::ranges::any_of(modules, [&](const char* each) { return dotted.ends_with(concat(each, ".weight")); });
    };
    if (is_any({".embed_tokens", ".tok_embeddings", ".word_embeddings"})) return &embeddings_;
    return is_any({".lm_head", ".output", ".output_layer"}) ? &head_ : nullptr;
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
  StoredTensor embeddings_;
  StoredTensor head_;
  /// A vision model's decoder is nested differently by its files, by each release of transformers, and by trainers that
  /// wrap the decoder alone. So these words may come in any order; a tower's name is not among them.
  std::string holders_ = ".base_model.model.language_model.";
  std::map<std::string, const StoredMatrix*> matrices_;
  std::set<std::string> kinds_;
};

/// PEFT's name for the module of a tensor, which begins inside its wrapper.
std::string peft_module(const std::string& stem) {
  const std::size_t wrapper = stem.rfind(kPeftPrefix);
  return wrapper == std::string::npos ? stem : stem.substr(wrapper + kPeftPrefix.size());
}

bool is_in_tower(const std::string& stem) {
  return std::ranges::any_of(
      std::array{".visual.", ".vision_tower.", ".vision_model.", ".multi_modal_projector.", ".connector.", ".mlp1.",
                 ".vision_proj.", ".embed_vision.", ".vision_embedder."},
      [dotted = concat(".", stem, ".")](const char* part) { return dotted.find(part) != std::string::npos; });
}

/// Whether two tensors hold the same numbers, in whichever float types. Without `other`, whether all are zero.
bool has_values_of(const StoredTensor& tensor, const StoredTensor* other) {
  if (!is_float(tensor.type) || (other != nullptr && (!is_float(other->type) || other->shape != tensor.shape))) {
    return false;
  }
  constexpr std::uint64_t kRun = 1 << 16;
  for (std::uint64_t first = 0; first < tensor.elements(); first += kRun) {
    const std::uint64_t count = std::min(kRun, tensor.elements() - first);
    const auto read = [&](const StoredTensor& from) {
      std::vector<std::byte> bytes(count * size_of(from.type));
      from.source->read(from.offset + first * size_of(from.type), bytes);
      return bytes;
    };
    const std::vector<std::byte> own = read(tensor);
    const std::vector<std::byte> others = other != nullptr ? read(*other) : std::vector<std::byte>();
    for (std::uint64_t index = 0; index < count; ++index) {
      const float expected = other != nullptr ? load_float(others.data(), other->type, index) : 0;
      if (load_float(own.data(), tensor.type, index) != expected) return false;
    }
  }
  return true;
}

class LoraReader {
 public:
  LoraReader(const std::filesystem::path& folder, const Targets& targets, TowerUse tower)
      : config_(folder), tensors_(read_adapter_tensors(folder)), targets_(targets), tower_(tower) {}

  std::map<std::string, LoraPair> read() {
    std::map<std::string, LoraPair> pairs;
    for (const StoredTensor& tensor : tensors_.all()) {
      const std::string_view name = tensor.name;
      if (changes_nothing(tensor)) continue;
      const bool is_lora_a = name.ends_with(kLoraASuffix);
      if ((!is_lora_a && !name.ends_with(kLoraBSuffix)) || name.size() > kLongestModuleName) {
        throw tensor_error(tensor, concat("is not a linear layer's lora_A or lora_B. ", kAdaptersRun));
      }
      const std::string stem(name.substr(0, name.size() - kLoraASuffix.size()));
      if (const std::string other = concat(stem, is_lora_a ? kLoraBSuffix : kLoraASuffix); !tensors_.contains(other)) {
        throw tensor_error(tensor, concat("lacks its other half, `", other, "`. Save the adapter again"));
      }
      if (!is_lora_a || is_idle_in_tower(stem)) continue;
      const StoredMatrix& base = base_of(tensor, stem);
      if (!config_.adapts(peft_module(stem))) {
        untargeted_.push_back(peft_module(stem));
      } else if (!pairs.emplace(module_name(base), read_pair(stem, base)).second) {
        throw tensor_error(tensor, concat("is the second for `", module_name(base), "`. Save one adapter a folder"));
      }
    }
    return pairs;
  }

  /// What `read` left out, as PEFT does.
  std::vector<std::string> omissions() const {
    std::vector<std::string> found;
    if (const std::vector<std::string> fields = config_.foreign_fields(); !fields.empty()) {
      constexpr std::size_t kLongestList = 200;
      found.push_back(concat("fields that are not PEFT's (", join(fields).substr(0, kLongestList), ")"));
    }
    if (!untargeted_.empty()) {
      found.push_back(concat("the tensors of ", untargeted_.size(), " modules that its config does not target (",
                             untargeted_.front(), " is one)"));
    }
    if (!heads_.empty()) found.push_back(concat("a head that gives no tokens (", join(heads_), ")"));
    return found;
  }

 private:
  bool changes_nothing(const StoredTensor& tensor) {
    if (tensor.name.ends_with(kLoraASuffix) || tensor.name.ends_with(kLoraBSuffix)) return false;
    const std::string name = peft_module(tensor.name);
    if (const std::string module = name.substr(0, name.find('.')); is_trainers_head(module)) {
      heads_.insert(module);
      return true;
    }
    // Two variants keep these for training alone.
    for (const char* part : {".lora_velora_embed", ".lora_monteclora_sampler"}) {
      if (name.find(part) != std::string::npos) return true;
    }
    // `save_embedding_layers` copies these whether or not they were trained.
    const StoredTensor* own = targets_.find_table(name);
    return own != nullptr && has_values_of(tensor, own);
  }

  /// "all-linear" adapts a tower too, but training on text leaves each of its lora_B at zero.
  bool is_idle_in_tower(const std::string& stem) {
    if (tower_ == TowerUse::none || !is_in_tower(stem)) return false;
    return tower_ == TowerUse::left_out ||
           has_values_of(tensors_.take(concat(stem, kLoraBSuffix), DType::f32), nullptr);
  }

  const StoredMatrix& base_of(const StoredTensor& tensor, const std::string& stem) const {
    if (const StoredMatrix* base = targets_.find(stem)) return *base;
    if (stem.ends_with(".kv_b_proj")) {
      throw tensor_error(tensor,
                         "adapts `kv_b_proj`, which latent attention never applies to its cache. Merge the "
                         "adapter into its base model with PEFT's merge_and_unload");
    }
    throw tensor_error(tensor, concat("adapts none of this decoder's ", targets_.description(), ". ", kCheckBase,
                                      ". If so, it adapts embeddings, a head, a tower or experts: ", kAdaptersRun));
  }

  LoraPair read_pair(const std::string& stem, const StoredMatrix& base) {
    const std::string module = peft_module(stem);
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
    return {take(kLoraASuffix, rank.size, base.inputs), take(kLoraBSuffix, base.outputs, rank.size),
            config_.scale(module)};
  }

  PeftConfig config_;
  TensorSet tensors_;
  const Targets& targets_;
  TowerUse tower_;
  std::vector<std::string> untargeted_;
  std::set<std::string> heads_;
};

Lora read_lora(const std::string& name, const std::string& folder, const Targets& targets, TowerUse tower,
               std::vector<std::string>& notices) {
  if (name.empty()) throw InvalidArgumentError(concat("The adapter in ", folder, " has an empty name. Give it one."));
  try {
    LoraReader reader(folder, targets, tower);
    Lora lora{name, reader.read()};
    if (lora.pairs.empty()) {
      throw CheckpointError(concat(folder,
                                   " holds no tensors for a linear of the decoder that `target_modules` names. ",
                                   "Save the adapter again."));
    }
    if (const std::vector<std::string> omissions = reader.omissions(); !omissions.empty()) {
      notices.push_back(concat("The adapter '", name, "' loads without ", join(omissions, ", or "), "."));
    }
    return lora;
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat("Cannot use the adapter '", name, "'. ", error.what()));
  }
}

}  // namespace

std::vector<Lora> read_loras(const std::map<std::string, std::string>& folders, const DecoderSpec& decoder,
                             TowerUse tower, std::vector<std::string>& notices) {
  if (folders.empty()) return {};
  if (folders.size() > kMaxLoras) {
    throw InvalidArgumentError(concat("adapters lists ", folders.size(), ". List ", kMaxLoras, " at most."));
  }
  if (!decoder.lora.image.pairs.empty()) {
    throw CheckpointError(concat("Cannot use the adapter '", folders.begin()->first,
                                 "': this model's linears already have Partial LoRA for images. Merge the adapter into "
                                 "the model with PEFT's merge_and_unload, or set language_model_only."));
  }
  const Targets targets(decoder);
  std::vector<Lora> adapters;
  adapters.reserve(folders.size());
  for (const auto& [name, folder] : folders) adapters.push_back(read_lora(name, folder, targets, tower, notices));
  return adapters;
}

}  // namespace tailrace

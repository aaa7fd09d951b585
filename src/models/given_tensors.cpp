#include "models/given_tensors.h"

#include <map>
#include <string>

#include "checkpoint/word_list.h"
#include "checkpoint/wrappers.h"

namespace tailrace {
namespace {

/// The same for a tensor's name in a checkpoint, in transformers' memory and under a trainer's wrappers.
std::string common_name(const std::string& wrapped) {
  static const std::map<std::string, std::string> synonyms{{"block_sparse_moe", "mlp"},
                                                           {"w1", "gate_proj"},
                                                           {"w2", "down_proj"},
                                                           {"w3", "up_proj"},
                                                           {"vision_embedder", "embed_vision"}};
  const std::string name = unwrapped(wrapped);
  std::string common;
  for (std::size_t start = 0; start <= name.size();) {
    const std::size_t end = std::min(name.find('.', start), name.size());
    const std::string part = name.substr(start, end - start);
    start = end + 1;
    if (is_among(" model language_model vision_model multimodal_embedder module ", part)) continue;
    const auto synonym = synonyms.find(part);
    common += concat('.', synonym == synonyms.end() ? part : synonym->second);
  }
  return common;
}

const std::string& first_name(const MatrixSource& matrix) { return matrix.slices.front().stored->weight.name; }

class TensorMatcher {
 public:
  explicit TensorMatcher(const Model& model) : model_(model) {
    for (const StoredTensor& tensor : model.origin->tensors.all()) {
      by_name_.emplace(tensor.name, tensor);
      // Those that would be mistaken for each other go by their own names alone.
      const auto [entry, is_new] = by_common_name_.emplace(common_name(tensor.name), tensor.name);
      if (!is_new) entry->second.clear();
    }
  }

  void add(const StoredTensor& given) {
    if (const StoredTensor* stored = find(given.name)) return put(given, *stored);
    const std::string name = common_name(given.name);
    if (model_.decoder.head.slices.empty() && (name == ".lm_head.weight" || name == ".embed_tokens.weight")) {
      // A tied pair is stored once, and a state dict has both its names.
      tied_twin_ = given;
    } else if (name.ends_with(".experts.gate_up_proj") && given.shape.size() == 3) {
      split_experts(given, {"gate_proj", "up_proj"});
    } else if (name.ends_with(".experts.down_proj") && given.shape.size() == 3) {
      split_experts(given, {"down_proj"});
    } else {
      throw unknown(given.name);
    }
  }

  std::vector<StoredTensor> finish() {
    const std::string& embeddings = first_name(model_.decoder.embeddings);
    if (tied_twin_ && !matched_.contains(embeddings)) put(*tied_twin_, by_name_.at(embeddings));
    // Some checkpoints store a tied pair twice, and a trainer's parameters have it once.
    if (!model_.decoder.head.slices.empty() && declares_tie() && matched_.contains(embeddings)) {
      const std::string& head = first_name(model_.decoder.head);
      if (!matched_.contains(head)) put(matched_.at(embeddings), by_name_.at(head));
    }
    std::vector<StoredTensor> all;
    all.reserve(matched_.size());
    for (const auto& [name, tensor] : matched_) all.push_back(tensor);
    return all;
  }

 private:
  bool declares_tie() const {
    const Config& config = model_.origin->config;
    return config.flag("tie_word_embeddings", config.object("text_config").flag("tie_word_embeddings", false));
  }

  const StoredTensor* find(const std::string& name) const {
    if (const auto own = by_name_.find(name); own != by_name_.end()) return &own->second;
    const auto common = by_common_name_.find(common_name(name));
    return common == by_common_name_.end() || common->second.empty() ? nullptr : &by_name_.at(common->second);
  }

  InvalidArgumentError unknown(const std::string& name) const {
    return InvalidArgumentError(concat("The update has the tensor `", name.substr(0, 200),
                                       "`, which this model lacks. Its tensors have names such as `",
                                       first_name(model_.decoder.embeddings), "`. Nothing was changed."));
  }

  /// `fused` is [experts, outputs, inputs], with the outputs of each of the `linears` in turn.
  void split_experts(const StoredTensor& fused, const std::vector<std::string>& linears) {
    const std::string experts = fused.name.substr(0, fused.name.rfind('.') + 1);
    const auto name_at = [&](std::int64_t expert, const std::string& linear) {
      return concat(experts, expert, '.', linear, ".weight");
    };
    if (fused.shape[1] % std::ssize(linears) != 0 || fused.elements() == 0 ||
        find(name_at(fused.shape[0], linears.front())) != nullptr) {
      throw InvalidArgumentError(concat("The update's tensor `", fused.name.substr(0, 200), "` is ",
                                        describe(fused.shape),
                                        ", which is not all of that layer's experts. Nothing was changed."));
    }
    StoredTensor part = fused;
    part.shape = {fused.shape[1] / std::ssize(linears), fused.shape[2]};
    for (std::int64_t expert = 0; expert < fused.shape[0]; ++expert) {
      for (const std::string& linear : linears) {
        part.name = name_at(expert, linear);
        const StoredTensor* stored = find(part.name);
        if (stored == nullptr) throw unknown(part.name);
        put(part, *stored);
        part.offset += part.bytes();
      }
    }
  }

  void put(StoredTensor given, const StoredTensor& stored) {
    // Buffers of integers are no weights.
    if (!is_float(stored.type) && !is_float(given.type)) return;
    const auto refusal = [&](const auto&... fault) {
      return InvalidArgumentError(
          concat("The update's tensor `", given.name, "` ", fault..., ". Nothing was changed."));
    };
    if (!is_float(given.type) || !is_float(stored.type)) throw refusal("should be float16, bfloat16 or float32");
    if (given.shape != stored.shape)
      throw refusal("is ", describe(given.shape), ", but should be ", describe(stored.shape));
    if (matched_.contains(stored.name)) throw refusal("is given twice");
    given.name = stored.name;
    matched_.emplace(stored.name, std::move(given));
  }

  const Model& model_;
  std::map<std::string, StoredTensor> by_name_;
  std::map<std::string, std::string> by_common_name_;
  std::map<std::string, StoredTensor> matched_;
  std::optional<StoredTensor> tied_twin_;
};

}  // namespace

std::vector<StoredTensor> match_tensors(const Model& model, const std::vector<StoredTensor>& given) {
  if (model.format != "hf") {
    throw InvalidArgumentError(concat("This model is quantised (", model.format,
                                      "), so its weights cannot be updated. ",
                                      "Load the 16-bit model, or train an adapter and load that."));
  }
  TensorMatcher matcher(model);
  for (const StoredTensor& tensor : given) matcher.add(tensor);
  return matcher.finish();
}

}  // namespace tailrace

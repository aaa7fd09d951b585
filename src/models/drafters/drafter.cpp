#include "models/drafters/drafter.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/text.h"
#include "checkpoint/declared_quantization.h"
#include "checkpoint/folder.h"
#include "checkpoint/rounded_matrix.h"
#include "device/speculation.h"
#include "models/drafters/kinds.h"

namespace tailrace {
namespace {

constexpr std::array<std::string_view, 4> kDrafterMethods{"eagle", "eagle3", "dflash", "dspark"};
constexpr std::string_view kDraftersRun = "Tailrace runs the drafters EAGLE-1, EAGLE-3, DFlash, DFlash 2 and DSpark";
/// EAGLE has no trained count, and its later drafts are seldom kept.
constexpr int kUsualEagleDrafts = 4;
constexpr int kUsualMtpDrafts = 3;

void check_drafter_options(const DrafterOptions& options) {
  if (std::ranges::find(kDrafterMethods, options.method) == kDrafterMethods.end()) {
    throw InvalidArgumentError(concat("The speculative method is '", options.method,
                                      "', but a learned drafter's should be one of ", join(kDrafterMethods), "."));
  }
  if (options.folder.empty()) {
    throw InvalidArgumentError(
        concat("The speculative method '", options.method, "' needs a drafter. Give its folder as the draft model."));
  }
  if (std::error_code ignored; !std::filesystem::is_directory(options.folder, ignored)) {
    throw CheckpointError(concat("The drafter's folder ", options.folder,
                                 " does not exist. Give the folder that holds its config.json and weights."));
  }
}

/// Other trainers' names for the same tensors.
std::string usual_drafter_name(std::string name) {
  for (const auto& [other, usual] : {std::pair<std::string_view, std::string_view>{"model.", ""},
                                     {"fusion_fc.", "fc."},
                                     {"transformer.", "layers.0."},
                                     {"encoder.fc.", "fc."},
                                     {"encoder.output_norm_enc.", "hidden_norm."}}) {
    if (name.starts_with(other)) name.replace(0, other.size(), usual);
  }
  return name;
}

void reject_other_drafters(const DrafterConfig& config) {
  if (config.is_named("eagle4")) {
    throw CheckpointError(concat(config.top().origin(), " describes an EAGLE-4 drafter, whose licence is not open. ",
                                 kDraftersRun, "; use one of those."));
  }
  const std::string key = "speculators_model_type";
  const std::string type = config.top().text(key, "eagle");
  if (type != "dflash2" && std::ranges::find(kDrafterMethods, type) == kDrafterMethods.end()) {
    config.top().reject(key, std::string(kDraftersRun));
  }
}

/// The authors of EAGLE name Llama's architecture, so the tensors must tell.
DrafterKind find_drafter_kind(const DrafterConfig& config, const TensorSet& tensors, const std::string& folder) {
  if (config.is_named("dflash") || config.is_named("dspark") || tensors.contains("hidden_norm.weight")) {
    return DrafterKind::block;
  }
  if (config.is_named("eagle3") || eagle_layer_name(tensors) == "midlayer." ||
      tensors.contains("layers.0.hidden_norm.weight")) {
    return DrafterKind::eagle3;
  }
  if (config.is_named("eagle") || has_linear(tensors, "fc")) return DrafterKind::eagle1;
  throw CheckpointError(concat(folder, " holds no drafter: it has no `fc` to read the target's hidden states, so it ",
                               "may be an ordinary model. ", kDraftersRun,
                               "; give one that was trained for this model."));
}

void check_method(const DrafterOptions& options, DrafterKind kind, const DrafterConfig& config) {
  const bool is_block = kind == DrafterKind::block;
  const std::string method = is_block ? block_method(config) : kind == DrafterKind::eagle3 ? "eagle3" : "eagle";
  if (options.method == method || (is_block && !options.method.starts_with("eagle"))) return;
  throw InvalidArgumentError(concat("The speculative method is '", options.method, "', but the drafter in ",
                                    options.folder, " is of another kind. Set the method to '", method, "'."));
}

/// `spec.drafts` is the count that a block drafter was trained for.
int choose_drafts(const DrafterOptions& options, const DrafterSpec& spec) {
  const int wanted = options.block_size > 0 ? options.block_size - 1 : options.drafts;
  if (spec.kind != DrafterKind::block) return wanted > 0 ? wanted : kUsualEagleDrafts;
  if (wanted <= spec.drafts) return wanted > 0 ? wanted : std::min(spec.drafts, kMaxDrafts);
  const bool by_block = options.block_size > 0;
  throw InvalidArgumentError(
      concat(by_block ? "dflash_block_size is " : "num_speculative_tokens is ", by_block ? wanted + 1 : wanted,
             ", but the ", spec.name, " drafter in ", options.folder, " was trained for ", spec.drafts,
             " drafts at a time. Leave it unset, or make it at most ", by_block ? spec.drafts + 1 : spec.drafts, "."));
}

void round_to_4_bits(MatrixSource& matrix) {
  const auto suits = [](const MatrixSlice& slice) {
    return can_round(*slice.stored) && slice.first_output % 8 == 0 && slice.outputs % 8 == 0;
  };
  if (!std::ranges::all_of(matrix.slices, suits)) return;
  std::map<std::shared_ptr<const StoredMatrix>, std::shared_ptr<const StoredMatrix>> rounded;
  for (MatrixSlice& slice : matrix.slices) {
    std::shared_ptr<const StoredMatrix>& found = rounded[slice.stored];
    if (!found) found = rounded_matrix(*slice.stored);
    slice.stored = found;
  }
}

void round_gemms(DrafterSpec& spec) {
  round_to_4_bits(spec.projection);
  for (DraftLayerSpec& layer : spec.layers) {
    AttentionSpec::visit_matrices(layer.attention, round_to_4_bits);
    if (layer.latent) {
      // The expansion runs in 16 bits however it is stored.
      LatentAttentionSpec::visit_matrices(*layer.latent, [&](MatrixSource& matrix) {
        if (&matrix != &layer.latent->expansion) round_to_4_bits(matrix);
      });
    }
    MlpSpec::visit_matrices(layer.mlp, round_to_4_bits);
  }
  round_to_4_bits(spec.head);
}

}  // namespace

DrafterSpec read_drafter(const DrafterOptions& options, const DecoderSpec& target, Problems* problems) {
  check_drafter_options(options);
  const std::filesystem::path folder = options.folder;
  const DrafterConfig config(read_config(folder));
  reject_other_drafters(config);
  TensorSet tensors = read_tensors(folder, problems);
  // Without all its files, even its kind is unknown.
  if (problems != nullptr && !problems->empty()) return {};
  tensors.rename(usual_drafter_name);
  const DrafterKind kind = find_drafter_kind(config, tensors, options.folder);
  check_method(options, kind, config);
  if (std::error_code ignored; std::filesystem::exists(folder / "mask_embedding.pt", ignored)) {
    throw CheckpointError(concat(options.folder, " has a mask_embedding.pt, but Tailrace takes the mask's embedding ",
                                 "from the table of tokens. Use another drafter."));
  }
  const DeclaredQuantization declared(folder, {config.top()});
  tensors.set_hints(declared.hints());

  const DrafterReader reader(config, tensors, target);
  DrafterSpec spec = kind == DrafterKind::block    ? read_block_drafter(reader)
                     : kind == DrafterKind::eagle3 ? read_eagle3(reader)
                                                   : read_eagle1(reader);
  // These serve training, or estimate acceptance, which the engine measures.
  for (const char* module : {"t2d", "confidence_head", "verifier_norm", "verifier_lm_head"}) {
    tensors.ignore_module(module);
  }
  tensors.ignore_ending_with("inv_freq");
  tensors.reject_leftovers(concat(spec.layers.size(), "-layer ", spec.name, " drafter"));
  // Some trainers copy the target's config, with a quantisation that is not the drafter's.
  if (!tensors.found().formats.empty()) declared.check_agrees(tensors.found());

  spec.drafts = choose_drafts(options, spec);
  if (options.rounds) round_gemms(spec);
  return spec;
}

DrafterSpec finish_mtp(DrafterSpec spec, const DrafterOptions& options) {
  spec.drafts = options.drafts > 0 ? options.drafts : kUsualMtpDrafts;
  if (options.rounds) round_gemms(spec);
  return spec;
}

}  // namespace tailrace

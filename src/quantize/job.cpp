#include "quantize/job.h"

#include <iomanip>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "base/file.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/safetensors_writer.h"
#include "engine/requests/validation.h"
#include "quantize/linears.h"
#include "quantize/quantizer.h"
#include "quantize/room.h"
#include "quantize/unfusing.h"

namespace tailrace {
namespace {

namespace fs = std::filesystem;

/// Those that are rounded.
std::set<const StoredMatrix*> linears_of(const DecoderSpec& decoder) {
  std::set<const StoredMatrix*> linears;
  for (const SublayerSpec* sublayer : decoder.sublayers()) {
    sublayer->visit_matrices([&](const MatrixSource& matrix) {
      if (&matrix == kept_matrix(*sublayer)) return;
      for (const MatrixSlice& slice : matrix.slices) linears.insert(slice.stored.get());
    });
  }
  return linears;
}

void check_group_size(const DecoderSpec& decoder, int group_size) {
  if (group_size != 32 && group_size != 64 && group_size != 128) {
    throw InvalidArgumentError(concat("The group size is ", group_size, ". Set --w-group-size to 32, 64 or 128."));
  }
  std::vector<int> widths;
  for (const SublayerSpec* sublayer : decoder.sublayers()) {
    sublayer->visit_matrices([&](const MatrixSource& matrix) { widths.push_back(matrix.inputs()); });
  }
  const int largest = std::accumulate(widths.begin(), widths.end(), group_size, std::gcd<int, int>);
  for (const int width : widths) {
    if (width % group_size == 0) continue;
    throw InvalidArgumentError(concat("The model has linear layers with ", width, " inputs, which groups of ",
                                      group_size, " do not divide. ",
                                      largest >= 32 ? concat("Use --w-group-size ", largest, ".")
                                                    : "No group size suits this model; run it as it is."));
  }
}

Model open_source(const fs::path& source, const EngineOptions& options, const Recipe& recipe) {
  validate(options);
  Model model = open_model(source, model_options(options));
  if (model.decoder.norms_outputs() || model.decoder.has_joint_norms()) {
    throw InvalidArgumentError(concat("Tailrace cannot quantise ", model.family,
                                      ", whose norms on sublayers' outputs or ",
                                      "over all heads its calibration lacks. Use a published quantised release."));
  }
  const auto* experts = std::get_if<ExpertsSpec>(&model.decoder.layers.front().back().body);
  if (experts != nullptr && experts->bank >= 0) {
    throw InvalidArgumentError(concat("Tailrace cannot quantise ", model.family,
                                      ", whose layers share their experts. Use a published quantised release."));
  }
  if (model.format != "hf") {
    throw InvalidArgumentError(concat(source.string(), " is already quantised (", model.format,
                                      "). Run it as it is, or quantise the original 16-bit model."));
  }
  if (std::holds_alternative<LatentAttentionSpec>(model.decoder.layers.front().front().body)) {
    throw InvalidArgumentError(concat(source.string(), " is a ", model.family,
                                      ", and Tailrace cannot quantise latent attention. Run a published FP8 or 4-bit "
                                      "checkpoint of it."));
  }
  check_group_size(model.decoder, recipe.group_size);
  return model;
}

ChosenDevices open_devices(const EngineOptions& options) {
  const CallerContext kept;
  return choose_devices(options);
}

NamedTensors by_name(const TensorSet& set) {
  NamedTensors tensors;
  // A model that opened has other types only in tables that it rebuilds, such as `position_ids`.
  for (const StoredTensor& tensor : set.all()) {
    if (tensor.type != DType::other) tensors[tensor.name] = tensor;
  }
  return tensors;
}

std::vector<StoredTensor> listed(const NamedTensors& tensors) {
  std::vector<StoredTensor> list;
  for (const auto& [name, tensor] : tensors) list.push_back(tensor);
  return list;
}

std::string shard_name(int index, int count) {
  return concat("model-", std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count, ".safetensors");
}

NamedTensors read_shard(const fs::path& path) {
  TensorSet set(path.string());
  add_safetensors(std::make_shared<File>(path), set);
  return by_name(set);
}

/// Up to the first that is absent or damaged.
std::vector<NamedTensors> finished_layers(const fs::path& folder, int layers) {
  std::vector<NamedTensors> finished;
  Problems problems;
  for (int layer = 0; layer < layers && problems.empty(); ++layer) {
    passes(&problems, [&] { finished.push_back(read_shard(folder / shard_name(layer, layers + 1))); });
  }
  return finished;
}

}  // namespace

QuantizationJob::QuantizationJob(const fs::path& source, const EngineOptions& options, const Recipe& recipe)
    : QuantizationJob(source, options, recipe, FileWatch::Scope()) {}

QuantizationJob::QuantizationJob(const fs::path& source, const EngineOptions& options, const Recipe& recipe,
                                 const FileWatch::Scope& /*watching*/)
    : model_(open_source(source, options, recipe)),
      recipe_(recipe),
      tensors_(by_name(read_tensors(source))),
      devices_(open_devices(options)) {
  unfuse_experts(model_, tensors_);
}

QuantizationJob::~QuantizationJob() {
  const CallerContext kept;
  const ChosenDevices closing = std::move(devices_);
}

std::uint64_t QuantizationJob::output_bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [name, tensor] : tensors_) bytes += tensor.bytes();
  for (const StoredMatrix* linear : linears_of(model_.decoder)) {
    const std::uint64_t weights = linear->weight.elements();
    const std::uint64_t groups = weights / recipe_.group_size;
    bytes += recipe_.packing == Packing::none ? weights * sizeof(float) : (weights + groups) / 2 + 2 * groups;
    bytes += recipe_.packing == Packing::gptq ? linear->inputs * sizeof(std::int32_t) : 0;
    bytes -= linear->weight.bytes();
  }
  return bytes;
}

std::vector<std::string> QuantizationJob::kept_modules() const {
  std::vector<std::string> modules;
  for (const SublayerSpec* sublayer : model_.decoder.sublayers()) {
    if (const MatrixSource* kept = kept_matrix(*sublayer)) {
      for (const MatrixSlice& slice : kept->slices) modules.push_back(module_name(*slice.stored));
    }
    if (const auto* delta_net = std::get_if<DeltaNetSpec>(&sublayer->body)) {
      modules.push_back(delta_net->filter.name.substr(0, delta_net->filter.name.rfind('.')));
    }
  }
  return modules;
}

void QuantizationJob::check(const Request& sample) const {
  if (std::ssize(sample.prompt) > model_.context_limit) {
    throw InvalidArgumentError(concat("The sample has ", sample.prompt.size(), " tokens, but the model was made for ",
                                      model_.context_limit, ". Shorten it, or lower its images' max_dynamic_patch."));
  }
  validate(sample, {.vocabulary = model_.decoder.shape.vocabulary,
                    .hidden_size = model_.decoder.shape.hidden_size,
                    .session_len = std::numeric_limits<int>::max(),
                    .images = model_.vision ? std::optional(model_.vision->layout()) : std::nullopt,
                    .picture_area = std::numeric_limits<int>::max()});
}

void QuantizationJob::check_room(std::int64_t tokens) const {
  const CallerContext kept;
  check_room_for_tokens(model_.decoder, *devices_.devices.front(), tokens);
}

void QuantizationJob::run(std::span<const Request> samples, const fs::path& folder, const JobWatcher& watcher) {
  const CallerContext kept;
  std::vector<CalibrationSample> prompts;
  for (const Request& sample : samples) {
    check(sample);
    prompts.push_back({sample.prompt, sample.images});
  }
  const auto layers = static_cast<int>(model_.decoder.layers.size());
  std::vector<NamedTensors> finished = finished_layers(folder, layers);
  if (std::ssize(finished) < layers) {
    Quantizer quantizer(model_, tensors_, recipe_, prompts, *devices_.devices.front(),
                        *devices_.communicators.ranks.front(), watcher.poll);
    for (int layer = 0; layer < layers; ++layer) {
      const bool resumed = layer < std::ssize(finished);
      if (resumed) {
        quantizer.replay_layer(finished[layer]);
      } else {
        const fs::path path = folder / shard_name(layer, layers + 1);
        const NamedTensors made = quantizer.quantize_layer();
        files_->check();
        write_safetensors(path, listed(made), watcher.poll);
        finished.push_back(read_shard(path));
      }
      watcher.layer_done(layer + 1, resumed);
    }
  }

  Shards shards;
  NamedTensors rest = tensors_;
  for (const NamedTensors& layer : finished) {
    shards.emplace_back(shard_name(static_cast<int>(shards.size()), layers + 1), listed(layer));
    for (const auto& [name, tensor] : layer) rest.erase(name);
  }
  for (const StoredMatrix* linear : linears_of(model_.decoder)) rest.erase(linear->weight.name);
  const auto& [name, others] = shards.emplace_back(shard_name(layers, layers + 1), listed(rest));
  write_safetensors(folder / name, others, watcher.poll);
  files_->check();
  write_safetensors_index(folder, shards);
}

}  // namespace tailrace

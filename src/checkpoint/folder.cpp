#include "checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>

#include "base/file.h"
#include "base/text.h"
#include "checkpoint/advice.h"
#include "checkpoint/safetensors.h"

namespace tailrace {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kConfigFile = "config.json";
constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// Broken links are listed too, so that opening them tells what is wrong. Hidden files are not: macOS leaves `._`
/// twins.
Names list_folder(const fs::path& folder) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with('.')) names.insert(name);
  }
  if (error) {
    throw CheckpointError(concat("Cannot open the model folder ", folder.string(), ": ", error.message(),
                                 ". Give the folder that holds config.json and the weights."));
  }
  return names;
}

Names ending_with(const Names& names, std::string_view suffix) {
  Names found;
  for (const std::string& name : names) {
    if (name.ends_with(suffix)) found.insert(name);
  }
  return found;
}

Names indexed_files(const fs::path& index_path) {
  const Config index = Config::read(index_path);
  const Config weight_map = index.object("weight_map");
  Names files;
  for (const std::string& tensor : weight_map.keys()) {
    const std::string file = weight_map.text(tensor);
    if (file.empty() || file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      weight_map.reject(tensor, "should name a file in the same folder");
    }
    files.insert(file);
  }
  if (files.empty()) index.reject("weight_map", "should give each tensor's file");
  return files;
}

/// For a name such as model-00002-of-00008.safetensors, the 8.
std::optional<std::size_t> shard_count(std::string_view name) {
  constexpr std::string_view kMark = "-of-";
  const std::size_t mark = name.rfind(kMark);
  if (mark == std::string_view::npos) return {};
  name.remove_prefix(mark + kMark.size());
  std::size_t count = 0;
  if (std::from_chars(name.data(), name.data() + name.size(), count).ec != std::errc()) return {};
  return count;
}

/// Whether these are one lone file, or as many shards as each one's name says.
bool is_whole_set(const Names& files) {
  return !files.empty() && std::all_of(files.begin(), files.end(), [&](const std::string& file) {
    return shard_count(file).value_or(1) == files.size();
  });
}

CheckpointError no_safetensors(const fs::path& folder, const Names& present) {
  for (const std::string_view suffix : {".gguf", ".bin", ".pth", ".pt"}) {
    Names others = ending_with(present, suffix);
    others.erase("training_args.bin");
    if (others.empty()) continue;
    return CheckpointError(concat(folder.string(), " holds its weights as ",
                                  suffix == ".gguf" ? "GGUF" : "PyTorch pickles", " (", *others.begin(), "). ",
                                  kFormatsRun, ". Use a safetensors release of this model."));
  }
  return CheckpointError(
      concat(folder.string(), " holds no weights: it has no .safetensors file. ", "Download the whole model."));
}

Names weight_files(const fs::path& folder) {
  const Names present = list_folder(folder);
  Names indexed = present.contains(kIndexFile) ? indexed_files(folder / kIndexFile) : Names();
  // As in transformers, a single file outranks an index left from an earlier save.
  if (present.contains(kSingleFile) && !indexed.contains(kSingleFile)) return {kSingleFile};

  Names missing;
  std::set_difference(indexed.begin(), indexed.end(), present.begin(), present.end(),
                      std::inserter(missing, missing.end()));
  if (!indexed.empty() && missing.empty()) return indexed;

  Names found = ending_with(present, ".safetensors");
  found.erase("adapter_model.safetensors");
  const bool index_is_stale = missing.size() == indexed.size();
  if (index_is_stale && is_whole_set(found)) return found;
  if (!missing.empty()) {
    throw CheckpointError(concat(folder.string(), " lacks ", missing.size(), " of the ", indexed.size(), " files that ",
                                 kIndexFile, " lists, starting with ", *missing.begin(), ". Download the rest."));
  }
  if (found.empty()) throw no_safetensors(folder, present);
  throw CheckpointError(concat(folder.string(), " has no ", kIndexFile,
                               ", and its weight files are not one whole set: ", join(found),
                               ". Download the index and any missing shards."));
}

}  // namespace

Config read_config(const fs::path& folder) {
  const Names present = list_folder(folder);
  if (present.contains(kConfigFile)) return Config::read(folder / kConfigFile);
  std::string_view advice = "Give the folder that holds config.json and the weights.";
  if (present.contains("snapshots")) advice = "Give the model's Hub id, or one of the folders under snapshots/.";
  if (present.contains("adapter_config.json")) advice = "It holds an adapter; merge that into its base model first.";
  if (present.contains("triton_models")) advice = "It holds a converted workspace; give the original model instead.";
  throw CheckpointError(concat(folder.string(), " has no config.json. ", advice));
}

TensorSet read_tensors(const fs::path& folder) {
  TensorSet tensors(folder.string());
  for (const std::string& file : weight_files(folder)) add_safetensors(std::make_shared<File>(folder / file), tensors);
  return tensors;
}

}  // namespace tailrace

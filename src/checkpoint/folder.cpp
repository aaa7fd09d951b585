#include "checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <exception>
#include <optional>
#include <set>

#include "base/file.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "checkpoint/advice.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "checkpoint/wrappers.h"

namespace tailrace {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kConfigFile = "config.json";

struct FileFormat {
  std::string_view stem;
  std::string_view suffix;
  void (*add)(const std::shared_ptr<const ByteSource>&, TensorSet&);

  std::string single_file() const { return concat(stem, suffix); }
  std::string index_file() const { return concat(stem, suffix, ".index.json"); }
};

constexpr FileFormat kSafetensors{"model", ".safetensors", add_safetensors};
constexpr FileFormat kTorchFiles{"pytorch_model", ".bin", add_torch_file};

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

/// The files that may hold the model's weights, should there be no index.
Names likely_files(const Names& present, const FileFormat& format) {
  Names found = ending_with(present, format.suffix);
  // Trainers leave many other things in .bin files.
  std::erase_if(found, [&](const std::string& name) {
    return &format == &kTorchFiles ? !name.starts_with(format.stem)
                                   : name == "adapter_model.safetensors" || name == "value_head.safetensors";
  });
  return found;
}

/// Safetensors win, but a stray one, or their index alone, does not hide PyTorch's files.
const FileFormat& choose_format(const Names& present) {
  const Names safetensors = likely_files(present, kSafetensors);
  const bool indexed = present.contains(kSafetensors.index_file());
  for (const std::string& name : safetensors) {
    if (indexed || name.starts_with(kSafetensors.stem)) return kSafetensors;
  }
  if (!likely_files(present, kTorchFiles).empty()) return kTorchFiles;
  return present.contains(kTorchFiles.index_file()) && !indexed && safetensors.empty() ? kTorchFiles : kSafetensors;
}

CheckpointError no_weights(const fs::path& folder, const Names& present) {
  if (const Names gguf = ending_with(present, ".gguf"); !gguf.empty()) {
    return CheckpointError(concat(folder.string(), " holds its weights as GGUF (", *gguf.begin(), "). ", kFormatsRun,
                                  ". Use a safetensors release of this model."));
  }
  std::string advice = "Download the whole model.";
  for (const std::string_view suffix : {".pt", ".pth", ".bin"}) {
    for (const std::string& name : ending_with(present, suffix)) {
      if (name == "training_args.bin" || name.ends_with("_stats.pth")) continue;
      advice = concat("If ", name,
                      " is the model's state dict, rename it to pytorch_model.bin; if not, download the whole model.");
    }
  }
  return CheckpointError(
      concat(folder.string(), " holds no weights: it has no .safetensors file and no pytorch_model.bin. ", advice));
}

Names weight_files(const fs::path& folder, const Names& present, const FileFormat& format) {
  const std::string single_file = format.single_file();
  const std::string index_file = format.index_file();
  Names indexed = present.contains(index_file) ? indexed_files(folder / index_file) : Names();
  // As in transformers, a single file outranks an index left from an earlier save.
  if (present.contains(single_file) && !indexed.contains(single_file)) return {single_file};

  Names missing;
  std::set_difference(indexed.begin(), indexed.end(), present.begin(), present.end(),
                      std::inserter(missing, missing.end()));
  if (!indexed.empty() && missing.empty()) return indexed;

  Names found = likely_files(present, format);
  const bool index_is_stale = missing.size() == indexed.size();
  if (index_is_stale && is_whole_set(found)) return found;
  if (!missing.empty()) {
    throw CheckpointError(concat(folder.string(), " lacks ", missing.size(), " of the ", indexed.size(), " files that ",
                                 index_file, " lists, starting with ", *missing.begin(), ". Download the rest."));
  }
  if (found.empty()) throw no_weights(folder, present);
  throw CheckpointError(concat(folder.string(), " has no ", index_file,
                               ", and its weight files are not one whole set: ", join(found),
                               ". Download the index and any missing shards."));
}

struct Header {
  std::shared_ptr<const File> file;
  TensorSet tensors{""};
  std::exception_ptr failure;

  template <typename Step>
  void attempt(const Step& step) {
    try {
      if (!failure) step();
    } catch (const CheckpointError&) {
      failure = std::current_exception();
    }
  }
};

/// On several threads, since experts make for tens of thousands of tensors.
std::vector<Header> read_headers(const fs::path& folder, const Names& files, const FileFormat& format) {
  std::vector<Header> headers;
  // A file belongs to the FileWatch of the thread that opens it.
  for (const std::string& name : files) {
    Header& header = headers.emplace_back();
    header.attempt([&] { header.file = std::make_shared<File>(folder / name); });
  }
  const auto count = static_cast<int>(headers.size());
  ThreadPool(std::clamp(count / 2, 1, 4)).for_each(count, [&](int index, int /*thread*/) {
    Header& header = headers[index];
    header.attempt([&] { format.add(header.file, header.tensors); });
  });
  return headers;
}

/// The name that a bare model gives a tensor of one that was saved inside a trainer's or PEFT's wrapper.
std::string bare_name(const std::string& stored) {
  std::string name = unwrapped(stored);
  for (const auto& [wrapped, bare] : {std::pair<std::string_view, std::string_view>{"base_model.model.", ""},
                                      {"model.model.", "model."},
                                      {"model.lm_head.", "lm_head."},
                                      {"model.language_model.model.", "model.language_model."},
                                      {"language_model.model.model.", "language_model.model."}}) {
    if (name.starts_with(wrapped)) name.replace(0, wrapped.size(), bare);
  }
  return name;
}

}  // namespace

Config read_config(const fs::path& folder) {
  const Names present = list_folder(folder);
  if (present.contains(kConfigFile)) return Config::read(folder / kConfigFile);
  std::string_view advice = "Give the folder that holds config.json and the weights.";
  if (present.contains("snapshots")) advice = "Give the model's Hub id, or one of the folders under snapshots/.";
  if (present.contains("adapter_config.json"))
    advice = "It holds an adapter; give its base model, and list this in `adapters`.";
  if (present.contains("triton_models")) advice = "It holds a converted workspace; give the original model instead.";
  if (present.contains("unfinished-quantisation")) advice = "Its quantisation is unfinished; run that command again.";
  throw CheckpointError(concat(folder.string(), " has no config.json. ", advice));
}

TensorSet read_tensors(const fs::path& folder, Problems* problems) {
  TensorSet tensors(folder.string(), problems);
  const Names present = list_folder(folder);
  const FileFormat& format = choose_format(present);
  Names files = likely_files(present, format);
  if (!passes(problems, [&] { files = weight_files(folder, present, format); })) tensors.expect_gaps();
  for (Header& header : read_headers(folder, files, format)) {
    const auto add = [&] {
      if (header.failure) std::rethrow_exception(header.failure);
      tensors.add_all(header.tensors);
    };
    if (!passes(problems, add)) tensors.expect_gaps();
  }
  tensors.rename(bare_name);
  return tensors;
}

}  // namespace tailrace

#include "checkpoint/safetensors_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::uint64_t kPieceBytes = 8 << 20;

/// Written under another name until `finish`.
class NewFile {
 public:
  explicit NewFile(fs::path path)
      : path_(std::move(path)),
        draft_(path_.string() + ".part"),
        descriptor_(open(draft_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    require(descriptor_ >= 0);
  }
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile() {
    close(descriptor_);
    unlink(draft_.c_str());
  }

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      require(written >= 0 || errno == EINTR);
      bytes = bytes.subspan(std::max<ssize_t>(written, 0));
    }
  }

  void finish() const { require(fsync(descriptor_) == 0 && rename(draft_.c_str(), path_.c_str()) == 0); }

 private:
  void require(bool worked) const {
    if (worked) return;
    const std::string cause = std::generic_category().message(errno);
    throw Error(concat("Cannot write ", path_.string(), ": ", cause, ". Make room there, or choose another folder."));
  }

  fs::path path_;
  fs::path draft_;
  int descriptor_;
};

const char* stored_name(DType type) {
  if (type == DType::f32) return "F32";
  if (type == DType::f16) return "F16";
  return type == DType::bf16 ? "BF16" : "I32";
}

/// A pickle's names need not be UTF-8.
std::string text_of(const json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

}  // namespace

void write_safetensors(const fs::path& path, std::vector<StoredTensor> tensors, const std::function<void()>& poll) {
  // The format allows no gaps, so only this order leaves every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const StoredTensor& tensor) { return size_of(tensor.type); });
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::uint64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {
        {"dtype", stored_name(tensor.type)}, {"shape", tensor.shape}, {"data_offsets", {end, end + tensor.bytes()}}};
    end += tensor.bytes();
  }
  std::string text = text_of(header, -1);
  text.resize(round_up(text.size() + sizeof end, 64) - sizeof end, ' ');
  const std::uint64_t length = text.size();

  const NewFile file(path);
  file.append(std::as_bytes(std::span(&length, 1)));
  file.append(std::as_bytes(std::span(text)));
  std::vector<std::byte> buffer(std::min(end, kPieceBytes));
  for (const StoredTensor& tensor : tensors) {
    for (std::uint64_t done = 0; done < tensor.bytes(); done += kPieceBytes) {
      poll();
      const std::span piece(buffer.data(), std::min(kPieceBytes, tensor.bytes() - done));
      tensor.source->read(tensor.offset + done, piece);
      file.append(piece);
    }
  }
  file.finish();
}

void write_safetensors_index(const fs::path& folder, const Shards& shards) {
  json files = json::object();
  std::uint64_t bytes = 0;
  for (const auto& [name, tensors] : shards) {
    for (const StoredTensor& tensor : tensors) {
      files[tensor.name] = name;
      bytes += tensor.bytes();
    }
  }
  const std::string text = text_of({{"metadata", {{"total_size", bytes}}}, {"weight_map", files}}, 2) + "\n";
  const NewFile file(folder / "model.safetensors.index.json");
  file.append(std::as_bytes(std::span(text)));
  file.finish();
}

}  // namespace tailrace

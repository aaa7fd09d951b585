#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/memory_source.h"
#include "base/stored_tensor.h"

// Writes PyTorch's format, including files that torch.save never would.
namespace tailrace::test_files {

inline std::shared_ptr<const ByteSource> source_of(const std::string& content, const std::string& name = "shard") {
  const auto bytes = std::as_bytes(std::span(content));
  return std::make_shared<MemorySource>(std::vector<std::byte>(bytes.begin(), bytes.end()), name);
}

inline std::string little_endian(std::uint64_t value, int size) {
  std::string bytes;
  for (; size > 0; --size, value >>= 8U) bytes += static_cast<char>(value);
  return bytes;
}

inline std::string pickled(const std::string& text) { return 'X' + little_endian(text.size(), 4) + text; }
inline std::string pickled(std::int64_t number) { return "\x8a\x08" + little_endian(number, 8); }
inline std::string pickled(const Shape& sizes) {
  std::string bytes = "(";
  for (const std::int64_t size : sizes) bytes += pickled(size);
  return bytes + 't';
}

/// A name and a view of the only storage, whose class is "Half", "Int" or the like.
inline std::string pickled_item(const std::string& name, const std::string& type, std::int64_t offset,
                                const Shape& shape, const Shape& strides) {
  return concat(pickled(name), "ctorch._utils\n_rebuild_tensor_v2\nq\1((", pickled("storage"), "ctorch\n", type,
                "Storage\n", pickled("0"), pickled("cpu"), "K\1tQ", pickled(offset), pickled(shape), pickled(strides),
                "\x89", "ccollections\nOrderedDict\n)RtR");
}

inline std::string pickled_dict(const std::string& items) { return "\x80\2}(" + items + "u."; }

inline std::string torch_file(const std::string& pickle, const std::string& storage, bool zip64 = false) {
  const auto zeros = [](std::size_t count) { return std::string(count, '\0'); };
  const auto narrow = [&](std::uint64_t figure) { return little_endian(zip64 ? ~0U : figure, 4); };
  const auto wide = [](std::uint64_t figure) { return little_endian(figure, 8); };
  std::string body;
  std::string directory;
  for (const auto& [name, content] :
       {std::pair<std::string, std::string>{"m/data.pkl", pickle}, {"m/data/0", storage}}) {
    const std::size_t size = content.size();
    const std::string extra =
        zip64 ? concat(little_endian(1, 2), little_endian(24, 2), wide(size), wide(size), wide(body.size())) : "";
    const std::string lengths = little_endian(name.size(), 2) + little_endian(extra.size(), 2);
    directory +=
        concat("PK\1\2", zeros(16), narrow(size), narrow(size), lengths, zeros(10), narrow(body.size()), name, extra);
    body += concat("PK\3\4", zeros(22), lengths, name, extra, content);
  }
  const std::string end64 =
      concat("PK\6\6", wide(44), zeros(12), wide(2), wide(2), wide(directory.size()), wide(body.size()), "PK\6\7",
             zeros(4), wide(body.size() + directory.size()), little_endian(1, 4));
  return concat(body, directory, zip64 ? end64 : "", "PK\5\6", zeros(4), little_endian(2, 2), little_endian(2, 2),
                narrow(directory.size()), narrow(body.size()), zeros(2));
}

}  // namespace tailrace::test_files

#include "checkpoint/json_text.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace tailrace {
namespace {

constexpr int kMaxNesting = 64;

/// The length of the string literal that opens `text`, or all of it if it never closes.
std::size_t string_length(std::string_view text) {
  for (std::size_t at = 1; at < text.size(); ++at) {
    if (text[at] == '"') return at + 1;
    if (text[at] == '\\') ++at;
  }
  return text.size();
}

std::string_view leading_non_finite(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

}  // namespace

std::string read_text(const ByteSource& source, std::uint64_t offset, std::uint64_t bytes) {
  if (bytes > kMaxJsonBytes) {
    throw CheckpointError(concat(source.name(), " has ", bytes, " bytes of JSON or headers; at most ", kMaxJsonBytes,
                                 " are read. Download it again."));
  }
  std::string text(bytes, '\0');
  source.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void reject_placeholder(const ByteSource& source) {
  if (source.size() == 0) throw CheckpointError(concat(source.name(), " is empty. Download it again."));
  const std::string start = ascii_lower(read_text(source, 0, std::min<std::uint64_t>(source.size(), 32)));
  if (start.starts_with("version https://git-lfs")) {
    throw CheckpointError(
        concat(source.name(), " is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."));
  }
  if (start.starts_with("<!doctype") || start.starts_with("<html")) {
    throw CheckpointError(concat(source.name(), " is a web page, not the file itself. Download it again."));
  }
}

std::string to_strict_json(std::string_view text, const std::string& origin) {
  std::string strict;
  strict.reserve(text.size());
  int nesting = 0;
  while (!text.empty()) {
    const char next = text.front();
    if (next == ']' || next == '}') --nesting;
    if ((next == '[' || next == '{') && ++nesting > kMaxNesting) {
      throw CheckpointError(concat(origin, " is nested more than ", kMaxNesting, " levels deep."));
    }
    if (const std::string_view word = leading_non_finite(text); !word.empty()) {
      strict += concat('"', word, '"');
      text.remove_prefix(word.size());
      continue;
    }
    const std::size_t length = next == '"' ? string_length(text) : 1;
    strict += text.substr(0, length);
    text.remove_prefix(length);
  }
  return strict;
}

}  // namespace tailrace

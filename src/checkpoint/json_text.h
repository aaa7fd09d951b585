#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/byte_source.h"

namespace tailrace {

/// The safetensors format's limit on a header, which suits the other JSON files too.
inline constexpr std::uint64_t kMaxJsonBytes = 100'000'000;

std::string read_text(const ByteSource& source, std::uint64_t offset, std::uint64_t bytes);

/// Throws CheckpointError if `source` is what a failed download leaves: nothing, a Git LFS pointer or a web page.
void reject_placeholder(const ByteSource& source);

/// Readies JSON as Python writes it for a strict parser, by quoting NaN and Infinity. Throws CheckpointError for
/// nesting deep enough to exhaust the stack.
std::string to_strict_json(std::string_view text, const std::string& origin);

}  // namespace tailrace

#pragma once

#include <cstdint>

#include "files.h"

namespace tailrace {

inline constexpr int kTinyVocabulary = 200;
inline constexpr int kTinyWidth = 64;
/// Its embedding is NaN, and it is never the likeliest token.
inline constexpr std::int32_t kPoisonedToken = kTinyVocabulary - 1;

/// Writes a two-layer Llama with random weights.
void write_tiny_model(const test_files::TemporaryFolder& folder);
/// Writes the same as a Mistral, whose first layer has a window of 70 and whose second has none.
void write_tiny_windowed_model(const test_files::TemporaryFolder& folder);
/// Writes a Qwen3.5 of the same sizes, whose first layer is a delta net.
void write_tiny_hybrid_model(const test_files::TemporaryFolder& folder);
/// Writes an XComposer2-4KHD of the same sizes, whose tower has one block.
void write_tiny_vision_model(const test_files::TemporaryFolder& folder);

}  // namespace tailrace

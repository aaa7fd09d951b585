#pragma once

#include <string>

namespace tailrace::test_files {

/// What an input's first byte says the rest is.
enum FuzzedFormat : char { kSafetensorsFile, kSafetensorsHeader, kTorchFile, kTorchPickle, kFuzzedFormats };

/// Opens the input and reads its tensors "a" to "d". Returns how many it read; a CheckpointError is no failure.
int read_fuzzed(const std::string& input);

}  // namespace tailrace::test_files

#pragma once

#include "checkpoint/config.h"
#include "models/decoder_reader.h"

namespace tailrace {

/// What a family's own config class assumes for a field that config.json leaves out.
struct StandardDefaults {
  int max_positions = 2048;
  /// Whether `sliding_window` applies when `use_sliding_window` is absent.
  bool use_sliding_window = true;
};

/// Reads the fields that Llama's config introduced and most families share, as transformers 4 or 5 writes them.
/// Throws CheckpointError for one that asks for arithmetic that we do not have.
DecoderSettings read_standard_settings(const Config& config, const StandardDefaults& defaults);

}  // namespace tailrace

#pragma once

#include "models/decoder_reader.h"

namespace tailrace {

/// `wqkv` is stored a KV head at a time: its query heads, its key, its value. This puts all the queries first, then
/// the keys, then the values.
MatrixSource ungrouped(const MatrixSource& wqkv, const DecoderSettings& settings);

}  // namespace tailrace

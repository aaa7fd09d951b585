#pragma once

#include <cstdint>

#include "device/device.h"
#include "layers/decoder_spec.h"

// The device memory that quantising takes.
namespace tailrace {

/// So many experts are loaded together while they are rounded. Each load has a fixed cost, which small ones must share.
inline constexpr std::size_t kExpertsAtOnce = 32;

/// The most that the embeddings or any one sublayer take, beside the calibration tokens.
std::size_t layer_bytes(const DecoderSpec& decoder);

/// Throws OutOfMemoryError, with the figures, unless the device has both amounts free.
void check_room(Device& device, std::size_t layer_bytes, std::size_t token_bytes, std::int64_t tokens);

/// Throws OutOfMemoryError if so many calibration tokens cannot fit, however they are cut into samples.
void check_room_for_tokens(const DecoderSpec& decoder, Device& device, std::int64_t tokens);

}  // namespace tailrace

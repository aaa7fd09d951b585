#pragma once

#include "layers/vision/spec.h"
#include "models/readers/decoder.h"

namespace tailrace {

/// Mistral 3's tower and projector. `source` is the whole model.
VisionSpec read_pixtral(const DecoderSource& source, const DecoderSpec& decoder);

}  // namespace tailrace

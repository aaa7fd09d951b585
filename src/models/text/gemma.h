#pragma once

#include "models/readers/decoder.h"

namespace tailrace {

// Each takes a whole model, whose decoder's fields may be under `text_config`.
DecoderSpec read_gemma3_decoder(const DecoderSource& whole);
DecoderSpec read_gemma4_decoder(const DecoderSource& whole);

}  // namespace tailrace

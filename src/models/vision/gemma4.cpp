#include "models/families.h"
#include "models/text/gemma.h"

namespace tailrace {

ModelParts read_gemma4(const DecoderSource& source, bool language_model_only) {
  if (!language_model_only) {
    source.config.reject("model_type", "Tailrace lacks its tower. Set language_model_only to run it on text alone");
  }
  for (const char* part : {"vision_tower.", "embed_vision.", "vision_embedder.", "audio_tower.", "embed_audio."})
    source.tensors.ignore_containing(part);
  return {.decoder = read_gemma4_decoder(source)};
}

ModelParts read_gemma4_unified(const DecoderSource& source, bool language_model_only) {
  return read_gemma4(source, language_model_only);
}

}  // namespace tailrace

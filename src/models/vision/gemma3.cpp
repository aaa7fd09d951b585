#include "models/families.h"
#include "models/text/gemma.h"

namespace tailrace {

ModelParts read_gemma3(const DecoderSource& source, bool language_model_only) {
  if (!language_model_only) {
    source.config.reject("model_type", "Tailrace lacks its tower. Set language_model_only to run it on text alone");
  }
  for (const char* part : {"vision_tower.", "multi_modal_projector."}) source.tensors.ignore_containing(part);
  return {.decoder = read_gemma3_decoder(source)};
}

}  // namespace tailrace

// Intern-S1 and Intern-S1-mini: InternVL in transformers' layout, over Qwen3-MoE or Qwen3. Only the tokenizer is new.
#include "models/families.h"

namespace tailrace {

ModelParts read_interns1(const DecoderSource& source, bool language_model_only) {
  return read_internvl(source, language_model_only);
}

}  // namespace tailrace

// Intern-S2-Preview: Qwen3.5-MoE, with modules for time series that text and images never reach.
#include "models/families.h"

namespace tailrace {

ModelParts read_intern_s2_preview(const DecoderSource& source, bool language_model_only) {
  for (const char* module : {"model.time_series", "time_series_forecaster"}) source.tensors.ignore_module(module);
  return read_qwen3_5_moe(source, language_model_only);
}

}  // namespace tailrace

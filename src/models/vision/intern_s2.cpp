// Intern-S2-Preview and Mobius: Qwen3.5-MoE, with modules for time series that text and images never reach.
#include "models/families.h"
#include "models/vision/qwen_vit.h"

namespace tailrace {
namespace {

ModelParts read_intern_s2(const DecoderSource& source, bool language_model_only, Qwen3_5Mlp mlp) {
  for (const char* module : {"model.time_series", "time_series_forecaster"}) source.tensors.ignore_module(module);
  return read_qwen3_5_parts(source, language_model_only, mlp);
}

}  // namespace

ModelParts read_intern_s2_preview(const DecoderSource& source, bool language_model_only) {
  return read_intern_s2(source, language_model_only, Qwen3_5Mlp::experts);
}

ModelParts read_interns2_mobius(const DecoderSource& source, bool language_model_only) {
  return read_intern_s2(source, language_model_only, Qwen3_5Mlp::banks);
}

}  // namespace tailrace

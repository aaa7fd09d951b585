#pragma once

#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"
#include "models/pooling/pooling_model.h"

namespace tailrace {

inline constexpr std::string_view kEncoderNames = "bert, roberta, xlm-roberta and camembert";

/// Whether the config is that of BERT, or of RoBERTa or one of its twins, such as XLM-R.
bool is_text_encoder(const Config& config);

/// With any head of its own that the recipe asks for. The encoder's numerics are left unset, and its compute type is
/// the checkpoint's.
PoolingModel read_text_encoder(const Config& config, TensorSet& tensors, const PoolingRecipe& recipe);

}  // namespace tailrace

#pragma once

#include <string>

#include "checkpoint/tensor_set.h"
#include "models/pooling/pooling_model.h"

namespace tailrace {

/// Adds the linear layer `name` to the head, with its bias if it has one. Its tensor gives the count of outputs.
void add_head_layer(PoolingHeadSpec& head, TensorSet& tensors, const std::string& name,
                    HeadActivation activation = HeadActivation::none);

/// That of a decoder that transformers or LMDeploy runs as a classifier or a reward model.
void add_decoder_classifier(PoolingHeadSpec& head, TensorSet& tensors, const std::filesystem::path& folder);

/// See `PoolingRecipe::scored_tokens`. `table` is the language model's head.
void add_token_scores(PoolingHeadSpec& head, const StoredMatrix& table, const std::vector<int>& tokens);

void add_dense_module(PoolingHeadSpec& head, const DenseModule& module);

}  // namespace tailrace

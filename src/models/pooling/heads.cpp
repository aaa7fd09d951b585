#include "models/pooling/heads.h"

#include <algorithm>

#include "base/half.h"
#include "base/memory_source.h"
#include "checkpoint/folder.h"
#include "models/readers/decoder.h"

namespace tailrace {

void add_head_layer(PoolingHeadSpec& head, TensorSet& tensors, const std::string& name, HeadActivation activation) {
  const StoredTensor& weight = tensors.take(name + ".weight", DType::f32);
  const Shape& shape = weight.shape;
  if (shape.size() != 2 || shape[0] < 1 || shape[0] > kMaxWidth || shape[1] != head.width()) {
    throw tensor_error(weight, concat("has shape ", describe(shape), ", but should be a matrix with ", head.width(),
                                      " inputs, as that is the width of what comes before it"));
  }
  HeadLayerSpec layer{.weight = weight, .activation = activation};
  if (tensors.contains(name + ".bias")) {
    layer.bias = tensors.take_floats(name + ".bias", {{layer.outputs(), "the weight's outputs"}});
  }
  head.layers.push_back(std::move(layer));
}

void add_decoder_classifier(PoolingHeadSpec& head, TensorSet& tensors, const std::filesystem::path& folder) {
  if (tensors.has_module("score.0")) {
    add_head_layer(head, tensors, "score.0", HeadActivation::relu);
    add_head_layer(head, tensors, "score.2");
  } else if (tensors.has_module("score") || tensors.has_module("v_head")) {
    add_head_layer(head, tensors, tensors.has_module("score") ? "score" : "v_head");
  } else {
    throw CheckpointError(concat(folder.string(), " is meant to score texts, but has no head for that: its tensors ",
                                 "include neither `score.weight` nor `v_head.weight`. Save the whole model again."));
  }
}

void add_token_scores(PoolingHeadSpec& head, const StoredMatrix& table, const std::vector<int>& tokens) {
  const StoredTensor& weight = table.weight;
  if (table.format != WeightFormat::dense || table.bias) {
    throw tensor_error(weight, "is quantised or has a bias, but a reranker's head should be plain floats");
  }
  if (table.inputs != head.width()) throw tensor_error(weight, "can follow only one kind of pooling");
  std::vector<float> difference(table.inputs);
  std::vector<std::byte> row(size_of(weight.type) * table.inputs);
  float sign = 1;
  for (const int token : tokens) {
    if (token < 0 || token >= table.outputs) {
      throw tensor_error(weight, concat("has no row for token ", token, ", whose logit is the reranker's score"));
    }
    weight.source->read(weight.offset + row.size() * token, row);
    for (int i = 0; i < table.inputs; ++i) difference[i] += sign * load_float(row.data(), weight.type, i);
    sign = -1;
  }
  const std::span bytes = std::as_bytes(std::span(difference));
  head.layers.push_back({{.name = weight.name,
                          .source = std::make_shared<MemorySource>(std::vector(bytes.begin(), bytes.end())),
                          .shape = {1, table.inputs}}});
}

void add_dense_module(PoolingHeadSpec& head, const DenseModule& module) {
  TensorSet tensors = read_tensors(module.folder);
  const int inputs = head.width();
  add_head_layer(head, tensors, "linear", module.activation);
  head.layers.back().adds_input = module.adds_input;
  if (module.adds_input && head.width() != inputs) {
    throw CheckpointError(concat(module.folder.string(), ": `use_residual` is true, but Tailrace adds a dense layer's ",
                                 "input only to a result of the same width."));
  }
  tensors.reject_leftovers("one dense layer");
}

}  // namespace tailrace

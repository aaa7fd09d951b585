#include "engine/tiny_model.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "base/text.h"

namespace tailrace {
namespace {

class RandomCheckpoint {
 public:
  void add(const std::string& name, const std::vector<int>& shape, float mean, float spread) {
    const std::size_t start = values_.size();
    std::uniform_real_distribution<float> draw(mean - spread, mean + spread);
    values_.resize(start + std::reduce(shape.begin(), shape.end(), 1, std::multiplies()));
    for (float& value : std::span(values_).subspan(start)) value = draw(random_);
    entries_.push_back(concat('"', name, R"(":{"dtype":"F32","shape":[)", join(shape), R"(],"data_offsets":[)",
                              start * sizeof(float), ",", values_.size() * sizeof(float), "]}"));
  }
  void add_matrix(const std::string& name, int outputs, int inputs, float spread = 0.3F) {
    add(name + ".weight", {outputs, inputs}, 0, spread);
  }
  void add_norm(const std::string& name) { add(name + ".weight", {kTinyWidth}, 1, 0.3F); }
  void add_bias(const std::string& name) { add(name + ".bias", {kTinyWidth}, 0, 0.3F); }

  void add_outer(const std::string& embeddings, const std::string& head) {
    add_matrix(embeddings, kTinyVocabulary, kTinyWidth, 1);
    std::fill(values_.end() - kTinyWidth, values_.end(), NAN);
    add_matrix(head, kTinyVocabulary, kTinyWidth, 0.5F);
    std::fill(values_.end() - kTinyWidth, values_.end(), 0.0F);
    add_norm("model.norm");
  }

  /// `fields` name the family.
  void write(const test_files::TemporaryFolder& folder, const char* fields) const {
    folder.write("model.safetensors",
                 test_files::with_length(concat("{", join(entries_), "}")) +
                     std::string(reinterpret_cast<const char*>(values_.data()), values_.size() * sizeof(float)));
    folder.write("config.json", concat("{", fields, R"(,"torch_dtype":"float16",)",
                                       R"("num_hidden_layers":2,"num_attention_heads":1,"rms_norm_eps":1e-5,)",
                                       R"("max_position_embeddings":4096,"vocab_size":)", kTinyVocabulary,
                                       R"(,"hidden_size":)", kTinyWidth, R"(,"intermediate_size":)", kTinyWidth, "}"));
  }

 private:
  std::mt19937 random_{0};
  std::vector<float> values_;
  std::vector<std::string> entries_;
};

void add_clip(RandomCheckpoint& checkpoint) {
  const std::string tower = "vit.vision_tower.vision_model.";
  checkpoint.add(tower + "embeddings.class_embedding", {kTinyWidth}, 0, 1);
  checkpoint.add(tower + "embeddings.patch_embedding.weight", {kTinyWidth, 3, 14, 14}, 0, 0.1F);
  checkpoint.add_matrix(tower + "embeddings.position_embedding", 577, kTinyWidth);
  for (const char* name : {"pre_layrnorm", "encoder.layers.0.layer_norm1", "encoder.layers.0.layer_norm2"}) {
    checkpoint.add_norm(tower + name);
    checkpoint.add_bias(tower + name);
  }
  for (const char* name :
       {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj", "mlp.fc1", "mlp.fc2"}) {
    checkpoint.add_matrix(concat(tower, "encoder.layers.0.", name), kTinyWidth, kTinyWidth);
    checkpoint.add_bias(concat(tower, "encoder.layers.0.", name));
  }
  checkpoint.add_matrix("vision_proj.0", kTinyWidth, 4 * kTinyWidth, 0.1F);
  checkpoint.add_matrix("vision_proj.2", kTinyWidth, kTinyWidth);
  for (const char* name : {"vision_proj.0", "vision_proj.2"}) checkpoint.add_bias(name);
  checkpoint.add("plora_glb_GN", {1, 1, 4 * kTinyWidth}, 0, 1);
  checkpoint.add("plora_sub_GN", {1, 1, 1, 4 * kTinyWidth}, 0, 1);
}

RandomCheckpoint llama_checkpoint() {
  RandomCheckpoint checkpoint;
  checkpoint.add_outer("model.embed_tokens", "lm_head");
  for (const char* layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* name : {"input", "post_attention"}) checkpoint.add_norm(concat(layer, name, "_layernorm"));
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
      checkpoint.add_matrix(concat(layer, name, "_proj"), kTinyWidth, kTinyWidth);
    }
  }
  return checkpoint;
}

}  // namespace

void write_tiny_model(const test_files::TemporaryFolder& folder) {
  llama_checkpoint().write(folder, R"("architectures":["LlamaForCausalLM"],"model_type":"llama")");
}

void write_tiny_windowed_model(const test_files::TemporaryFolder& folder) {
  llama_checkpoint().write(folder,
                           R"("architectures":["MistralForCausalLM"],"model_type":"mistral","sliding_window":70,)"
                           R"("num_key_value_heads":1,"layer_types":["sliding_attention","full_attention"])");
}

void write_tiny_hybrid_model(const test_files::TemporaryFolder& folder) {
  RandomCheckpoint checkpoint;
  checkpoint.add_outer("model.embed_tokens", "lm_head");
  for (const char* layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* name : {"input", "post_attention"}) checkpoint.add_norm(concat(layer, name, "_layernorm"));
    for (const char* name : {"gate", "up", "down"}) {
      checkpoint.add_matrix(concat(layer, "mlp.", name, "_proj"), kTinyWidth, kTinyWidth, 0.1F);
    }
  }
  const std::string delta_net = "model.layers.0.linear_attn.";
  for (const auto& [name, outputs] : {std::pair{"qkv", 3 * kTinyWidth}, {"z", kTinyWidth}, {"b", 1}, {"a", 1}}) {
    checkpoint.add_matrix(concat(delta_net, "in_proj_", name), outputs, kTinyWidth, 0.1F);
  }
  checkpoint.add_matrix(delta_net + "out_proj", kTinyWidth, kTinyWidth);
  checkpoint.add(delta_net + "conv1d.weight", {3 * kTinyWidth, 1, 4}, 0, 0.5F);
  // The state decays slowly, so that a wrong one shows.
  for (const char* name : {"A_log", "dt_bias"}) checkpoint.add(delta_net + name, {1}, -3, 0.1F);
  checkpoint.add_norm(delta_net + "norm");
  const std::string attention = "model.layers.1.self_attn.";
  checkpoint.add_matrix(attention + "q_proj", 2 * kTinyWidth, kTinyWidth);
  for (const char* name : {"k_proj", "v_proj", "o_proj"})
    checkpoint.add_matrix(attention + name, kTinyWidth, kTinyWidth);
  for (const char* name : {"q_norm", "k_norm"}) checkpoint.add_norm(attention + name);
  checkpoint.write(folder, R"("architectures":["Qwen3_5ForCausalLM"],"model_type":"qwen3_5_text","head_dim":64,)"
                           R"("num_key_value_heads":1,"layer_types":["linear_attention","full_attention"],)"
                           R"("linear_num_key_heads":1,"linear_num_value_heads":1,"linear_key_head_dim":64,)"
                           R"("linear_value_head_dim":64)");
}

void write_tiny_vision_model(const test_files::TemporaryFolder& folder) {
  RandomCheckpoint checkpoint;
  checkpoint.add_outer("model.tok_embeddings", "output");
  for (const char* layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* name : {"attention_norm", "ffn_norm"}) checkpoint.add_norm(concat(layer, name));
    for (const std::string name :
         {"attention.wqkv", "attention.wo", "feed_forward.w1", "feed_forward.w2", "feed_forward.w3"}) {
      const auto [outputs, rank] = name.ends_with("qkv") ? std::pair{3 * kTinyWidth, 8} : std::pair{kTinyWidth, 16};
      checkpoint.add_matrix(layer + name, outputs, kTinyWidth);
      checkpoint.add_matrix(layer + name + ".Plora_A", rank, kTinyWidth);
      checkpoint.add_matrix(layer + name + ".Plora_B", outputs, rank, 0.1F);
    }
  }
  add_clip(checkpoint);
  checkpoint.write(folder, R"("architectures":["InternLM2ForCausalLM"],"model_type":"internlm2","bias":false)");
}

}  // namespace tailrace

#include "engine/tiny_model.h"

#include <cmath>
#include <random>
#include <vector>

#include "base/text.h"

namespace tailrace {

void write_tiny_model(const test_files::TemporaryFolder& folder) {
  std::mt19937 random(0);
  std::vector<float> values;
  std::vector<std::string> entries;
  const auto add = [&](const std::string& name, const std::vector<int>& shape, float mean, float spread) {
    const std::size_t start = values.size();
    std::uniform_real_distribution<float> draw(mean - spread, mean + spread);
    for (int left = shape[0] * (shape.size() == 2 ? shape[1] : 1); left > 0; --left) values.push_back(draw(random));
    entries.push_back(concat('"', name, R"(.weight":{"dtype":"F32","shape":[)", join(shape), R"(],"data_offsets":[)",
                             start * sizeof(float), ",", values.size() * sizeof(float), "]}"));
  };
  add("model.embed_tokens", {kTinyVocabulary, kTinyWidth}, 0, 1);
  std::fill(values.end() - kTinyWidth, values.end(), NAN);
  add("lm_head", {kTinyVocabulary, kTinyWidth}, 0, 0.5F);
  std::fill(values.end() - kTinyWidth, values.end(), 0.0F);
  add("model.norm", {kTinyWidth}, 1, 0.3F);
  for (const char* layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* name : {"input", "post_attention"}) add(concat(layer, name, "_layernorm"), {kTinyWidth}, 1, 0.3F);
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
      add(concat(layer, name, "_proj"), {kTinyWidth, kTinyWidth}, 0, 0.3F);
    }
  }
  folder.write("model.safetensors",
               test_files::with_length(concat("{", join(entries), "}")) +
                   std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
  folder.write("config.json",
               concat(R"({"architectures":["LlamaForCausalLM"],"model_type":"llama","torch_dtype":"float16",)",
                      R"("num_hidden_layers":2,"num_attention_heads":1,"rms_norm_eps":1e-5,)",
                      R"("max_position_embeddings":4096,"vocab_size":)", kTinyVocabulary, R"(,"hidden_size":)",
                      kTinyWidth, R"(,"intermediate_size":)", kTinyWidth, "}"));
}

}  // namespace tailrace

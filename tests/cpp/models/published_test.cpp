#include <functional>
#include <map>
#include <numeric>

#include "base/text.h"
#include "checkpoint/config.h"
#include "files.h"
#include "models/model.h"

// The published configs open at full size, over sparse files that hold headers and no weights.
namespace tailrace {
namespace {

using ::testing::FieldsAre;
using ::testing::HasSubstr;

class Published : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::is_directory(checkpoints_)) GTEST_SKIP() << "there is no " << checkpoints_;
  }

  void copy(const std::string& model, const std::string& file) const {
    std::filesystem::copy_file(checkpoints_ / model / file, folder_.path() / file);
  }

  /// Returns the bytes of its bf16 tensors.
  std::int64_t write_shard(const std::string& file, const std::map<std::string, Shape>& tensors) const {
    std::vector<std::string> entries;
    std::int64_t end = 0;
    for (const auto& [name, shape] : tensors) {
      const std::int64_t begin = end;
      end += std::reduce(shape.begin(), shape.end(), std::int64_t{2}, std::multiplies());
      entries.push_back(concat('"', name, R"(": {"dtype": "BF16", "shape": [)", join(shape), R"(], "data_offsets": [)",
                               begin, ",", end, "]}"));
    }
    const std::string start = test_files::with_length(concat("{", join(entries), "}"));
    std::filesystem::resize_file(folder_.write(file, start), start.size() + end);
    return end;
  }

  std::filesystem::path checkpoints_ = TAILRACE_SHARED_CHECKPOINTS;
  test_files::TemporaryFolder folder_;
};

void expect_sizes(const DecoderSpec& decoder, int intermediate_size, int query_heads, int kv_heads, int head_dim) {
  for (const LayerSpec& layer : decoder.layers) {
    ASSERT_EQ(layer.size(), 2U);
    EXPECT_THAT(std::get<AttentionSpec>(layer[0].body).heads, FieldsAre(query_heads, kv_heads, head_dim));
    EXPECT_EQ(std::get<MlpSpec>(layer[1].body).down.inputs(), intermediate_size);
  }
}

Shape internlm2_7b_shape(const std::string& name) {
  const auto is = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (is("norm")) return {4096};
  if (is(".wqkv")) return {6144, 4096};
  if (is(".wo")) return {4096, 4096};
  if (is(".w2")) return {4096, 14336};
  return {is("feed_forward") ? 14336 : 92544, 4096};
}

TEST_F(Published, InternLm2Chat7b) {
  copy("internlm2-chat-7b", "config.json");
  copy("internlm2-chat-7b", "model.safetensors.index.json");
  const Config index = Config::read(folder_.path() / "model.safetensors.index.json");
  const Config weight_map = index.object("weight_map");
  std::map<std::string, std::map<std::string, Shape>> shards;
  for (const std::string& name : weight_map.keys()) shards[weight_map.text(name)][name] = internlm2_7b_shape(name);
  std::int64_t bytes = 0;
  for (const auto& [file, tensors] : shards) bytes += write_shard(file, tensors);
  ASSERT_EQ(bytes, index.object("metadata").number("total_size", 0, 1e12));

  const Model model = open_model(folder_.path(), {});
  EXPECT_EQ(model.family, "internlm2");
  EXPECT_EQ(model.context_limit, 32768);
  EXPECT_EQ(model.decoder.compute_type, DType::bf16);
  EXPECT_EQ(model.decoder.layers.size(), 32U);
  EXPECT_THAT(model.decoder.shape, FieldsAre(92544, 4096));
  expect_sizes(model.decoder, 14336, 32, 8, 128);
  EXPECT_EQ(model.decoder.rope.base, 1e6);

  ModelOptions stretched;
  stretched.rope_scaling_factor = 2.5;
  EXPECT_EQ(open_model(folder_.path(), stretched).context_limit, 81920);
}

TEST_F(Published, Glm4Chat9b) {
  copy("glm-4-9b-chat", "config.json");
  std::map<std::string, Shape> tensors{{"transformer.embedding.word_embeddings.weight", {151552, 4096}},
                                       {"transformer.output_layer.weight", {151552, 4096}},
                                       {"transformer.encoder.final_layernorm.weight", {4096}},
                                       {"transformer.rotary_pos_emb.inv_freq", {32}}};
  for (int layer = 0; layer < 40; ++layer) {
    const std::string name = concat("transformer.encoder.layers.", layer, ".");
    tensors[name + "input_layernorm.weight"] = tensors[name + "post_attention_layernorm.weight"] = {4096};
    tensors[name + "self_attention.query_key_value.weight"] = {4608, 4096};
    tensors[name + "self_attention.query_key_value.bias"] = {4608};
    tensors[name + "self_attention.dense.weight"] = {4096, 4096};
    tensors[name + "mlp.dense_h_to_4h.weight"] = {27392, 4096};
    tensors[name + "mlp.dense_4h_to_h.weight"] = {4096, 13696};
  }
  write_shard("model.safetensors", tensors);

  const Model model = open_model(folder_.path(), {});
  EXPECT_EQ(model.family, "glm4");
  EXPECT_THAT(model.decoder.shape, FieldsAre(151552, 4096));
  expect_sizes(model.decoder, 13696, 32, 2, 128);
  EXPECT_EQ(model.decoder.final_norm.epsilon, 1.5625e-07F);
  for (const SublayerSpec* sublayer : model.decoder.sublayers()) EXPECT_EQ(sublayer->input_norm.epsilon, 1.5625e-07F);
  EXPECT_EQ(model.decoder.rope.base, 5e6);
  EXPECT_EQ(model.decoder.rope.dimensions, 64);
}

TEST_F(Published, DeepSeekV3) {
  copy("DeepSeek-V3", "config.json");
  std::map<std::string, Shape> tensors{{"model.embed_tokens.weight", {129280, 7168}},
                                       {"lm_head.weight", {129280, 7168}},
                                       {"model.norm.weight", {7168}},
                                       {"model.layers.4.enorm.weight", {7168}},
                                       {"model.layers.4.hnorm.weight", {7168}},
                                       {"model.layers.4.eh_proj.weight", {7168, 14336}},
                                       {"model.layers.4.shared_head.norm.weight", {7168}}};
  const auto add_mlp = [&](const std::string& name, int width) {
    tensors[name + "gate_proj.weight"] = tensors[name + "up_proj.weight"] = {width, 7168};
    tensors[name + "down_proj.weight"] = {7168, width};
  };
  for (int layer = 0; layer <= 4; ++layer) {
    const std::string name = concat("model.layers.", layer, ".");
    tensors[name + "input_layernorm.weight"] = tensors[name + "post_attention_layernorm.weight"] = {7168};
    tensors[name + "self_attn.q_a_proj.weight"] = {1536, 7168};
    tensors[name + "self_attn.q_a_layernorm.weight"] = {1536};
    tensors[name + "self_attn.q_b_proj.weight"] = {24576, 1536};
    tensors[name + "self_attn.kv_a_proj_with_mqa.weight"] = {576, 7168};
    tensors[name + "self_attn.kv_a_layernorm.weight"] = {512};
    tensors[name + "self_attn.kv_b_proj.weight"] = {32768, 512};
    tensors[name + "self_attn.o_proj.weight"] = {7168, 16384};
    add_mlp(name + (layer < 3 ? "mlp." : "mlp.shared_experts."), layer < 3 ? 18432 : 2048);
    if (layer < 3) continue;
    tensors[name + "mlp.gate.weight"] = {256, 7168};
    tensors[name + "mlp.gate.e_score_correction_bias"] = {256};
    for (int expert = 0; expert < 256; ++expert) add_mlp(concat(name, "mlp.experts.", expert, "."), 2048);
  }
  write_shard("model.safetensors", tensors);

  const Model model =
      open_model(folder_.path(), {.config_overrides = R"({"num_hidden_layers": 4, "quantization_config": null})",
                                  .drafter = {.method = "deepseek_mtp"}});
  EXPECT_EQ(model.context_limit, 163840);
  EXPECT_EQ(model.decoder.rope.amplitude, 1);
  const auto& attention = std::get<LatentAttentionSpec>(model.decoder.layers[3][0].body);
  EXPECT_THAT(attention.cache().heads, FieldsAre(128, 1, 576));
  EXPECT_NEAR(attention.score_scale, 0.135234, 1e-6);
  EXPECT_TRUE(model.drafter.has_value());
}

std::map<std::string, Shape> internvl2_2b_tensors() {
  std::map<std::string, Shape> tensors{{"language_model.model.tok_embeddings.weight", {92553, 2048}},
                                       {"language_model.output.weight", {92553, 2048}},
                                       {"language_model.model.norm.weight", {2048}},
                                       {"vision_model.embeddings.class_embedding", {1, 1, 1024}},
                                       {"vision_model.embeddings.position_embedding", {1, 1025, 1024}}};
  const auto add_biased = [&](const std::string& name, const Shape& shape) {
    tensors[name + ".weight"] = shape;
    tensors[name + ".bias"] = {shape.front()};
  };
  add_biased("vision_model.embeddings.patch_embedding", {1024, 3, 14, 14});
  add_biased("mlp1.0", {4096});
  add_biased("mlp1.1", {2048, 4096});
  add_biased("mlp1.3", {2048, 2048});
  for (int layer = 0; layer < 24; ++layer) {
    const std::string text = concat("language_model.model.layers.", layer, ".");
    tensors[text + "attention_norm.weight"] = tensors[text + "ffn_norm.weight"] = {2048};
    tensors[text + "attention.wqkv.weight"] = {4096, 2048};
    tensors[text + "attention.wo.weight"] = {2048, 2048};
    tensors[text + "feed_forward.w1.weight"] = tensors[text + "feed_forward.w3.weight"] = {8192, 2048};
    tensors[text + "feed_forward.w2.weight"] = {2048, 8192};
    const std::string block = concat("vision_model.encoder.layers.", layer, ".");
    tensors[block + "ls1"] = tensors[block + "ls2"] = {1024};
    for (const char* norm : {"norm1", "norm2"}) add_biased(block + norm, {1024});
    add_biased(block + "attn.qkv", {3072, 1024});
    add_biased(block + "attn.proj", {1024, 1024});
    add_biased(block + "mlp.fc1", {4096, 1024});
    add_biased(block + "mlp.fc2", {1024, 4096});
  }
  return tensors;
}

TEST_F(Published, InternVl2With2b) {
  copy("InternVL2-2B", "config.json");
  write_shard("model.safetensors", internvl2_2b_tensors());
  const Model model = open_model(folder_.path(), {});
  EXPECT_EQ(model.variant, "internlm2");
  const VisionSpec vision = model.vision.value_or(VisionSpec{});
  EXPECT_EQ(vision.compute_type, DType::bf16);
  EXPECT_THAT(vision.tower.shape, FieldsAre(448, 14, 1024, 4096, 16));
  EXPECT_EQ(vision.tower.blocks.size(), 24U);
  EXPECT_THAT(vision.layout(), FieldsAre(448, 16, false, false, 0, 1, 0.0, false, false, false, 0, 0));
  EXPECT_THAT(vision.tiling, FieldsAre(1, 12, true));
  EXPECT_FALSE(open_model(folder_.path(), {.language_model_only = true}).vision);

  const auto open_with = [&](const char* overrides) {
    return open_model(folder_.path(), {.config_overrides = overrides});
  };
  EXPECT_EQ(open_with(R"({"select_layer": -4})").vision.value_or(vision).tower.blocks.size(), 21U);
  for (const auto& [overrides, complaint] : std::vector<std::pair<const char*, const char*>>{
           {R"({"select_layer": 25})", "`select_layer` is 25"},
           {R"({"force_image_size": 224})", "positions are for 448 pixels"},
           {R"({"downsample_ratio": 0.3})", "`downsample_ratio` is 0.3"},
           {R"({"downsample_ratio": 0.25})", "[16 * vision_config.hidden_size] = [16384]"},
           {R"({"vision_config": null})", "`vision_config` is missing"},
           {R"({"vision_config": {"num_hidden_layers": 23}})", "no place in the model"},
           {R"({"vision_config": {"num_attention_heads": 7}})", "`vision_config.num_attention_heads` is 7"},
           {R"({"vision_config": {"qk_normalization": true}})", "attn.q_norm.weight"},
           {R"({"llm_config": {"model_type": "internvl_chat"}})", "`llm_config.model_type` is"},
           {R"({"llm_config": {"quantization_config": {"quant_method": "awq"}}})", "no tensor is quantised"}}) {
    EXPECT_THAT(test_files::refusal([&, text = overrides] { open_with(text); }), HasSubstr(complaint));
  }
}

}  // namespace
}  // namespace tailrace

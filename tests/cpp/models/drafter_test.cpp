#include <map>

#include "base/text.h"
#include "files.h"
#include "models/model.h"

// What the readers make of each trainer's config and tensor names.
namespace tailrace {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Drafters : public ::testing::Test {
 protected:
  static constexpr int kWidth = 64;
  static constexpr int kTokens = 96;

  void SetUp() override {
    shapes_ = {{"embed_tokens.weight", {kTokens, kWidth}}, {"norm.weight", {kWidth}}};
    for (int layer = 0; layer < 12; ++layer) add_layer(concat("layers.", layer, "."), kWidth, {"input_layernorm"});
    write("target", concat(R"({"model_type": "llama", "tie_word_embeddings": true, )", sizes(12), "}"));
    shapes_.clear();
  }

  static std::string sizes(int layers) {
    return concat(R"("vocab_size": )", kTokens, R"(, "hidden_size": )", kWidth, R"(, "intermediate_size": 128, )",
                  R"("num_attention_heads": 2, "num_hidden_layers": )", layers);
  }

  void add_layer(const std::string& name, int inputs, const std::vector<std::string>& norms) {
    for (const char* part : {"q", "k", "v"})
      shapes_[concat(name, "self_attn.", part, "_proj.weight")] = {kWidth, inputs};
    shapes_[name + "self_attn.o_proj.weight"] = {kWidth, kWidth};
    shapes_[name + "mlp.gate_proj.weight"] = shapes_[name + "mlp.up_proj.weight"] = {128, kWidth};
    shapes_[name + "mlp.down_proj.weight"] = {kWidth, 128};
    shapes_[name + "post_attention_layernorm.weight"] = {kWidth};
    for (const std::string& norm : norms) shapes_[concat(name, norm, ".weight")] = {kWidth};
  }

  void add_projection(std::int64_t taps) { shapes_["fc.weight"] = {kWidth, taps * kWidth}; }

  void add_eagle3() {
    add_layer("midlayer.", 2 * kWidth, {"input_layernorm", "hidden_norm"});
    add_projection(3);
    shapes_["norm.weight"] = {kWidth};
  }

  /// Two layers and two taps.
  void add_block() {
    for (const std::string name : {"layers.0.", "layers.1."}) {
      add_layer(name, kWidth, {"input_layernorm"});
      shapes_[name + "self_attn.q_norm.weight"] = shapes_[name + "self_attn.k_norm.weight"] = {kWidth / 2};
    }
    add_projection(2);
    shapes_["norm.weight"] = shapes_["hidden_norm.weight"] = {kWidth};
  }

  void write(const std::string& name, const std::string& config) const {
    std::vector<std::string> entries;
    std::string data;
    const auto add = [&](const std::string& tensor, const char* type, const Shape& shape, const std::string& bytes) {
      entries.push_back(concat('"', tensor, R"(": {"dtype": ")", type, R"(", "shape": [)", join(shape),
                               R"(], "data_offsets": [)", data.size(), ",", data.size() + bytes.size(), "]}"));
      data += bytes;
    };
    for (const auto& [tensor, shape] : shapes_) {
      add(tensor, "BF16", shape, std::string(StoredTensor{{}, {}, 0, DType::bf16, shape}.bytes(), 0));
    }
    std::string offsets;
    for (const std::int64_t offset : d2t_) append_bytes(offsets, offset);
    if (!d2t_.empty()) add("d2t", "I64", {std::ssize(d2t_)}, offsets);
    std::filesystem::create_directories(folder_.path() / name);
    folder_.write(name + "/config.json", config);
    folder_.write(name + "/model.safetensors", test_files::with_length(concat("{", join(entries), "}")) + data);
  }

  ModelOptions options_for(const std::string& method, const std::string& config) {
    write("drafter", concat("{", config, "}"));
    drafter_.method = method;
    drafter_.folder = folder_.path() / "drafter";
    return {.drafter = drafter_};
  }

  DrafterSpec open(const std::string& method, const std::string& config) {
    return *open_model(folder_.path() / "target", options_for(method, config)).drafter;
  }

  std::string objection(const std::string& method, const std::string& config) {
    try {
      open(method, config);
    } catch (const Error& error) {
      return error.what();
    }
    return "nothing was refused";
  }

  static WeightFormat format_of(const MatrixSource& matrix) { return matrix.slices.back().stored->format; }

  test_files::TemporaryFolder folder_;
  std::map<std::string, Shape> shapes_;
  std::vector<std::int64_t> d2t_;
  DrafterOptions drafter_;
  const std::string block_ = sizes(2) + R"(, "block_size": 8, "mask_token_id": 95)";
};

TEST_F(Drafters, Eagle1ReadsTheLastStateAndRoundsTheTargetsHead) {
  add_layer("layers.0.", kWidth, {});
  add_projection(2);
  shapes_["fc.bias"] = {kWidth};
  shapes_["embed_tokens.weight"] = {kTokens, kWidth};
  const DrafterSpec spec = open("eagle", sizes(1));
  EXPECT_THAT(spec.taps, ElementsAre(12));
  EXPECT_EQ(spec.drafts, 4);
  EXPECT_FALSE(spec.final_norm || spec.layers[0].input_norm);
  EXPECT_TRUE(spec.projection.slices[0].stored->bias);
  for (const MatrixSource& matrix :
       {spec.projection, spec.layers[0].attention.qkv, spec.layers[0].mlp.down, spec.head}) {
    EXPECT_EQ(format_of(matrix), WeightFormat::packed_int4);
  }
  EXPECT_EQ(format_of(spec.embeddings), WeightFormat::dense);
  drafter_.rounds = false;
  EXPECT_EQ(format_of(open("eagle", sizes(1)).head), WeightFormat::dense);
}

TEST_F(Drafters, EachFieldCountsTapsAsItsTrainerDoes) {
  add_eagle3();
  const auto taps = [&](const std::string& fields) { return open("eagle3", sizes(1) + fields).taps; };
  EXPECT_THAT(taps(""), ElementsAre(2, 6, 9));
  EXPECT_THAT(taps(R"(, "eagle_aux_hidden_state_layer_ids": [0, 5, 12])"), ElementsAre(0, 5, 12));
  EXPECT_THAT(taps(R"(, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 8]})"), ElementsAre(2, 6, 9));
  EXPECT_THAT(taps(R"(, "target_layer_ids": [0, 5, 11])"), ElementsAre(1, 6, 12));
  EXPECT_THAT(objection("eagle3", sizes(1) + R"(, "target_layer_ids": [0, 5, 12])"), HasSubstr("has 12 layers"));
  shapes_.clear();
  add_block();
  EXPECT_THAT(open("dflash", block_).taps, ElementsAre(2, 10));
}

TEST_F(Drafters, ASmallHeadsTokensAreOffsets) {
  add_eagle3();
  shapes_["lm_head.weight"] = {3, kWidth};
  const std::string config = sizes(1) + R"(, "draft_vocab_size": 3)";
  EXPECT_THAT(objection("eagle3", config), HasSubstr("`d2t`"));
  d2t_ = {0, 4, 93};
  const DrafterSpec spec = open("eagle3", config);
  EXPECT_THAT(spec.head_tokens, ElementsAre(0, 5, 95));
  EXPECT_EQ(format_of(spec.head), WeightFormat::dense);
  for (const std::int64_t offset : {std::int64_t{94}, std::int64_t{-3}, std::int64_t{1} << 32U}) {
    d2t_.back() = offset;
    EXPECT_THAT(objection("eagle3", config), HasSubstr("tokens 0 to 95"));
  }
}

TEST_F(Drafters, TheTrainedBlockGivesTheCountOfDrafts) {
  add_block();
  EXPECT_EQ(open("dspark", block_).drafts, 7);
  EXPECT_EQ(open("dflash", block_ + R"(, "dflash_config": {"block_size": 32})").block_rows(), 16);
  const DrafterSpec anchored = open("dflash", block_ + R"(, "architectures": ["Qwen3DSparkModel"], "markov_rank": 0)");
  EXPECT_TRUE(anchored.predicts_next && !anchored.selector);
  EXPECT_EQ(anchored.drafts, 8);
  drafter_.block_size = 4;
  EXPECT_EQ(open("dflash", block_).drafts, 3);
  drafter_.block_size = 9;
  EXPECT_THAT(objection("dflash", block_), AllOf(HasSubstr("trained for 7"), HasSubstr("at most 8")));
}

TEST_F(Drafters, OnlySlidingLayersAreCausalUnlessTheConfigSays) {
  add_block();
  const auto causal = [&](const std::string& fields) {
    const DrafterSpec spec = open(
        "dflash",
        concat(block_, R"(, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"])", fields));
    EXPECT_EQ(spec.layers[0].attention.window, 9);
    EXPECT_EQ(spec.layers[1].attention.window, 0);
    return std::vector{spec.layers[0].causal, spec.layers[1].causal};
  };
  EXPECT_THAT(causal(""), ElementsAre(true, false));
  EXPECT_THAT(causal(R"(, "is_causal": false)"), ElementsAre(false, false));
  EXPECT_THAT(causal(R"(, "sliding_window_non_causal": true)"), ElementsAre(false, false));
  EXPECT_THAT(causal(R"(, "dflash_config": {"causal": true})"), ElementsAre(true, true));
}

TEST_F(Drafters, DSparkInTheSpeculatorsFormat) {
  add_block();
  shapes_["markov_head.markov_w1.weight"] = shapes_["markov_head.markov_w2.weight"] = {kTokens, 32};
  shapes_["confidence_head.proj.weight"] = {1, kWidth};
  const DrafterSpec spec =
      open("dspark", concat(R"("speculators_model_type": "dspark", "block_size": 7, "mask_token_id": 3,
      "aux_hidden_state_layer_ids": [1, 4], "markov_rank": 32, "sample_from_anchor": true,
      "transformer_layer_config": {)",
                            sizes(2), "}"));
  EXPECT_EQ(spec.name, "DSpark");
  EXPECT_THAT(spec.taps, ElementsAre(1, 4));
  EXPECT_EQ(spec.drafts, 7);
  EXPECT_EQ(format_of(spec.selector->successors), WeightFormat::dense);
  EXPECT_TRUE(spec.selector->projection.slices.empty());
}

TEST_F(Drafters, DFlash2HasConvolutionsAndASelector) {
  add_block();
  for (const std::string name : {"0.attention_conv.", "0.mlp_conv.", "1.attention_conv.", "1.mlp_conv."}) {
    shapes_[concat("layers.", name, "base_kernel")] = {2, 2, kWidth};
    shapes_[concat("layers.", name, "kernel_projection.weight")] = {16, kWidth};
  }
  shapes_["candidate_selector.predecessor_codebook"] = {kTokens, 32};
  shapes_["candidate_selector.successor_codebook.weight"] = {kTokens, 32};
  shapes_["candidate_selector.hidden_projection.weight"] = {32, kWidth};
  const std::string config = block_ + R"(, "dflash_config": {"conv_kernel_size": 2, "conv_group_size": 16,
      "selector_rank": 32, "selector_top_k": 16, "output_multiplier": )";
  const DrafterSpec spec = open("dflash", config + "1.0}");
  EXPECT_EQ(spec.name, "DFlash 2");
  EXPECT_EQ(spec.selector->candidates, 16);
  EXPECT_EQ(format_of(spec.layers[1].mlp_convolution->projection), WeightFormat::dense);
  EXPECT_THAT(objection("dflash", config + "0.5}"), HasSubstr("`dflash_config.output_multiplier`"));
}

TEST_F(Drafters, OthersAreRefusedWithTheReason) {
  add_layer("layers.0.", kWidth, {"input_layernorm"});
  EXPECT_THAT(objection("eagle", sizes(1)), HasSubstr("ordinary model"));
  shapes_.clear();
  add_eagle3();
  EXPECT_THAT(objection("dflash", sizes(1)), HasSubstr("Set the method to 'eagle3'"));
  EXPECT_THAT(objection("eagle3", sizes(2)), HasSubstr("one layer"));
  EXPECT_THAT(objection("eagle3", sizes(1) + R"(, "architectures": ["LlamaForCausalLMEagle4"])"), HasSubstr("EAGLE-4"));
  EXPECT_THAT(objection("eagle3", sizes(1) + R"(, "target_hidden_size": 32)"), HasSubstr("hidden size is 64"));
  EXPECT_THAT(objection("eagle3", sizes(1) + R"(, "num_target_layers": 36)"), HasSubstr("layers is 12"));
  shapes_["mask_hidden"] = {kWidth};
  EXPECT_THAT(objection("eagle3", sizes(1)), HasSubstr("`mask_hidden` has no place"));
}

TEST_F(Drafters, ASurveyListsEachFaultyTensor) {
  add_block();
  shapes_.erase("norm.weight");
  add_projection(3);
  const ModelSurvey survey = survey_model(folder_.path() / "target", options_for("dflash", block_));
  EXPECT_THAT(survey.problems, ElementsAre(HasSubstr("`fc.weight`"), HasSubstr("`norm.weight`")));
  EXPECT_FALSE(survey.model);
}

}  // namespace
}  // namespace tailrace

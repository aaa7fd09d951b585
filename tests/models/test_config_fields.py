"""Each field that transformers reads from a model's config is honoured or refused by name."""

import copy
import dataclasses
import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from support.checkpoints import Recipe, reference_model, write_checkpoint
from support.edited_checkpoints import PROMPT, TINY, edited, logits_of
from support.matching import open_engine
from support.saved_models import save_model, sharp_model
from support.saved_vision_models import QwenRecipe, internvl_model, write_internvl, write_qwen
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import CheckpointError, InvalidArgumentError, _core
from tailrace.vision.processors import check_processor, read_smolvlm_processor

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TEXT_FAMILIES = {
    **{family: {} for family in ("llama", "mistral", "qwen2", "qwen3")},
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS,
}
DECODER = Recipe("qwen2", **TINY)
# They concern training, outputs other than logits, the choice of kernel or the tokenizer; or the tensors tell.
HARMLESS = re.compile(
    r".*(dropout(_prob)?|_token_id|_implementation)|initializer_range|layer_scale_init_value|router_.*|output_.*"
    r"|use_cache|return_dict|pretraining_tp|chunk_size_feed_forward|transformers_version|id2label|label2id|problem_type"
    r"|is_encoder_decoder|dtype|use_mask_token|image_seq_length|out_hidden_size"
    r"|number_of_conv_states|architectures"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder(family):
        place = tmp_path_factory.mktemp(family)
        if family in TEXT_FAMILIES:
            return save_model(sharp_model(family, **SIZES | TEXT_FAMILIES[family]), place)
        if family == "internvl":
            recipe = VisionRecipe("300m", DECODER)
            return write_internvl(place, recipe, internvl_model(recipe, reference_model(DECODER)))
        if family == "idefics3":
            tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
            text = SIZES | {"vocab_size": 512, "num_hidden_layers": 1}
            config = transformers.Idefics3Config(text_config=text, vision_config=tower | {"image_size": 64})
            return save_model(transformers.Idefics3ForConditionalGeneration(config), place)
        if family == "internvl_chat":
            return write_vision_checkpoint(place, VisionRecipe("300m", DECODER))
        if family == "glm4":
            return write_checkpoint(place, Recipe("glm4", **TINY))
        return write_qwen(place, QwenRecipe(family, DECODER, heads=1, head_dim=32, published=False))

    return folder


def problems_with(folder, fields):
    options = _core.EngineOptions()
    options.device, options.num_threads, options.config_overrides = "cpu", 1, json.dumps(fields)
    try:
        return " ".join(_core.inspect(str(folder), options, 0).problems)
    except InvalidArgumentError:  # An override that nothing reads.
        return ""


def optional_fields(*files):
    """Those that code asks a config for, though no class declares them."""
    sources = ((Path(transformers.__file__).parent / file).read_text() for file in files)
    return {name for source in sources for name in re.findall(r'attr\([\w.]*config, "(\w+)"', source)}


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "qwen2_vl", "qwen2_5_vl", "internvl", "idefics3"])
def test_every_field_of_transformers_is_read_or_known_to_be_harmless(family, saved):
    whole = transformers.AutoConfig.from_pretrained(saved(family))
    unread = []
    for part in ["", *(name for name in ("text_config", "vision_config") if hasattr(whole, name))]:
        config = getattr(whole, part, whole)
        fields = {field.name for field in dataclasses.fields(config)} | config.attribute_map.keys()
        if config is whole.get_text_config():
            fields |= optional_fields("masking_utils.py", "cache_utils.py", f"models/{family}/modeling_{family}.py")
            fields.add("per_layer_config")
        if (family, part) == ("qwen2_vl", "vision_config"):
            fields.remove("hidden_size")  # It is the decoder's.
        for field in (field for field in fields if not HARMLESS.fullmatch(field)):
            senseless = {field: [[1]]}
            if f"{field}` is [[1]]" not in problems_with(saved(family), {part: senseless} if part else senseless):
                unread.append(f"{part}.{field}")
    # A window's settings count only while it is switched on.
    assert {name for name in unread if not name.endswith((".sliding_window", ".max_window_layers"))} == set()


@pytest.mark.parametrize(
    ("family", "fields", "field"),
    [
        *((family, {"is_causal": False}, "is_causal") for family in ("llama", "qwen3_moe", "glm4", "qwen2_vl")),
        ("internvl", {"text_config": {"is_causal": False}}, "text_config.is_causal"),
        ("internvl_chat", {"llm_config": {"is_causal": False}}, "llm_config.is_causal"),
        ("qwen2_vl", {"vision_config": {"is_causal": True}}, "vision_config.is_causal"),
        ("mistral", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config.1"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("llama", {"transformers_weights": "ema.safetensors"}, "transformers_weights"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("glm4", {"pre_seq_len": 128}, "pre_seq_len"),
        ("glm4", {"quantization_bit": 4}, "quantization_bit"),
        ("internvl_chat", {"use_llm_lora": 16}, "use_llm_lora"),
    ],
)
def test_other_arithmetic_is_refused_by_name(family, fields, field, saved, tmp_path):
    with pytest.raises(CheckpointError, match=f"`{field}` is"):
        logits_of(edited(saved(family), tmp_path / "model", fields))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mistral", {"sliding_window": 5, "use_sliding_window": False}),
        ("mistral", {"sliding_window": 5, "layer_types": ["full_attention"] * 2}),
        ("mixtral", {"sliding_window": 5, "layer_types": ["full_attention"] * 2}),
        ("qwen3_moe", {"sliding_window": 5, "use_sliding_window": True, "layer_types": ["full_attention"] * 2}),
        ("llama", {"is_causal": True, "per_layer_config": {}, "transformers_weights": "model.safetensors"}),
        ("llama", {"unsloth_fixed": True, "unsloth_version": "2026.1.4", "group_size_ratio": 0.25}),
    ],
)
def test_a_field_means_what_it_does_to_transformers(family, fields, saved, tmp_path):
    folder = edited(saved(family), tmp_path / "model", fields)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = model(torch.tensor([PROMPT]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits_of(folder), expected, atol=0.05)


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "qwen2_vl"])
def test_sizes_that_are_left_out_are_transformers_own(family, saved, tmp_path):
    """The tensors are far smaller, so the refusals tell which sizes were assumed."""
    usual = transformers.AutoConfig.for_model(family).get_text_config().to_diff_dict()
    folder = edited(saved(family), tmp_path / "model")
    problems = []
    for fields in ({}, usual):
        fields = {"text_config": fields} if family == "qwen2_vl" else copy.copy(fields)
        (folder / "config.json").write_text(json.dumps(fields | {"model_type": family, "vision_config": {}}))
        problems.append(problems_with(folder, {}).replace("num_local_experts", "num_experts"))
    assert f"= [{usual['vocab_size']}, {usual['hidden_size']}]" in problems[0]
    assert re.findall(r"= \[[^]]*]|`[^`]*`", problems[0]) == re.findall(r"= \[[^]]*]|`[^`]*`", problems[1])


def test_a_towers_heads_may_go_by_the_usual_name(saved):
    assert transformers.Qwen2VLVisionConfig(num_heads=1, num_attention_heads=3).num_heads == 3
    assert "num_attention_heads` is 3" in problems_with(
        saved("qwen2_vl"), {"vision_config": {"num_attention_heads": 3}}
    )


def test_a_vision_models_type_may_be_named_at_the_top_alone(saved, tmp_path):
    fields = {"dtype": "bfloat16", "text_config": {"dtype": None}}
    folder = edited(
        saved("qwen2_vl"),
        tmp_path / "model",
        fields,
        lambda stored: {name: values.float() for name, values in stored.items()},
    )
    with open_engine(folder) as engine:
        assert engine.info.dtype == "bfloat16"


def test_an_override_of_a_repeated_field_is_not_lost(saved, tmp_path):
    folder = edited(saved("qwen2_vl"), tmp_path / "model", {"rms_norm_eps": 0.05})
    with pytest.raises(InvalidArgumentError, match=r"reads `text_config\.rms_norm_eps`"):
        logits_of(folder, config_overrides='{"rms_norm_eps": 0.5}')


def test_smolvlms_processor_is_read_where_transformers_5_saves_it(tmp_path):
    def save(**settings):
        processor = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 224}, **settings)
        (tmp_path / "processor_config.json").write_text(f'{{"image_processor": {processor.to_json_string()}}}')

    (tmp_path / "config.json").write_text('{"model_type": "idefics3"}')
    save(do_image_splitting=False, size={"longest_edge": 448})
    assert read_smolvlm_processor(tmp_path) == (448, False, 1)
    save(image_mean=[0.4, 0.5, 0.5])
    with pytest.raises(CheckpointError, match="image_mean"):
        check_processor(tmp_path)

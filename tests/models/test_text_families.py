"""Checkpoints that transformers saves give its logits: Qwen, Mistral, Llama 3, SmolLM3 and InternLM3."""

import functools
import json
import os
import shutil

import pytest
import sentencepiece
import torch

from support import checkpoint_tokenizers as tiny
from support.images import encode, open_pipeline
from support.matching import (
    MEAN_KL_LIMITS,
    assert_match,
    divergences,
    generate,
    kl_limit,
    open_engine,
)
from support.quantizing import quantized
from support.saved_checks import check, run
from support.saved_models import AWKWARD, save_model, sharp_model
from support.text_folders import edit_json
from tailrace import CheckpointError, GenerationConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TUNED_YARN = YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 37}
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
MODELS = {
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-yarn": (
        "qwen3",
        torch.float16,
        {"attention_bias": True, "rope_parameters": YARN, "max_position_embeddings": 80},
    ),
    "qwen2-tuned-yarn": ("qwen2", torch.float16, {"rope_parameters": TUNED_YARN, "max_position_embeddings": 256}),
    "qwen2-window": (
        "qwen2",
        torch.float16,
        {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 0},
    ),
    "qwen2-mixed": ("qwen2", torch.float16, WINDOW | {"num_hidden_layers": 6, "max_window_layers": 2}),
    "qwen3-mixed": (
        "qwen3",
        torch.bfloat16,
        WINDOW | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "smollm3": ("smollm3", torch.bfloat16, SMOLLM3),
    "smollm3-window": ("smollm3", torch.float16, SMOLLM3 | WINDOW | {"no_rope_layers": [0, 1, 0, 1]}),
    "mistral-window": ("mistral", torch.float16, {"sliding_window": 37}),
    "mistral": ("mistral", torch.bfloat16, {"sliding_window": None, "head_dim": 128}),
    "llama3": ("llama", torch.bfloat16, {"hidden_size": 336, "rope_parameters": LLAMA3, "tie_word_embeddings": True}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(name):
        model_type, dtype, fields = MODELS[name]
        model = sharp_model(model_type, dtype, **fields)
        return model, save_model(model, tmp_path_factory.mktemp(name), dtype)

    return model_and_folder


@pytest.mark.parametrize("name", MODELS)
def test_matches_what_transformers_saves(name, device, saved):
    assert check(*saved(name), device).family == MODELS[name][0]


@pytest.mark.parametrize("name", ["qwen3-yarn", "mistral-window", "qwen2-mixed"])
def test_matches_on_three_ranks_in_short_steps(name, device, saved):
    check(*saved(name), device, tp=3, devices=[0, 0, 0], max_prefill_token_num=23)


@pytest.mark.parametrize(("qkv_bias", "bias"), [(True, False), (False, True)])
def test_internlm3_is_a_llama_with_other_switches(qkv_bias, bias, device, tmp_path):
    dynamic = {"rope_type": "dynamic", "factor": 6.0, "rope_theta": 5e7}
    sizes = {"hidden_size": 336, "max_position_embeddings": 64}
    model = sharp_model("llama", attention_bias=True, mlp_bias=bias, rope_parameters=dynamic, **sizes)
    for layer in model.model.layers:
        for letter in "o" if qkv_bias else "qkv":
            getattr(layer.self_attn, f"{letter}_proj").bias = None
    save_model(model, tmp_path)
    config = AWKWARD | sizes | {"model_type": "internlm3", "qkv_bias": qkv_bias, "bias": bias, "rope_theta": 5e7}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": {"rope_type": "dynamic", "factor": 6}}))
    assert check(model, tmp_path, device).family == "internlm3"


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mistral-window", {"sliding_window": None}),
        ("mistral-window", {"sliding_window": 38}),
        ("qwen2-mixed", {"layer_types": None, "max_window_layers": 3}),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1]}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("qwen3-yarn", {"rope_parameters": {"attention_factor": 1.0}}),
        ("qwen2-tuned-yarn", {"rope_parameters": {"truncate": True}}),
    ],
    ids=str,
)
def test_each_field_counts(name, overrides, saved):
    model, folder = saved(name)
    with open_engine(folder, config_overrides=json.dumps(overrides)) as engine:
        assert all(rows.mean() > MEAN_KL_LIMITS["bfloat16"] for rows in divergences(model, run(engine)))


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("qwen2-mixed", ["layer_types"]),
        ("smollm3", ["no_rope_layers", "tie_word_embeddings", "rope_parameters"]),
        ("smollm3-window", ["layer_types"]),
    ],
    ids=str,
)
def test_what_is_left_out_takes_transformers_default(name, left_out, saved):
    check(*saved(name), "cpu", config_overrides=json.dumps(dict.fromkeys(left_out)))


@pytest.mark.skipif(not os.environ.get("TAILRACE_TEST_LONG"), reason="it takes 19 GB; set TAILRACE_TEST_LONG")
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_real_smollm3_matches(dtype, device, smollm3):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    question = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence. /no_think"}]
    prompt = AutoTokenizer.from_pretrained(smollm3).apply_chat_template(question, add_generation_prompt=True)
    with open_engine(smollm3, device, dtype=dtype) as engine:
        runs, limit = generate(engine, [prompt["input_ids"][-50:]]), kl_limit(engine, device)
    assert_match(AutoModelForCausalLM.from_pretrained(smollm3, dtype=torch.float32), runs, limit)


def test_internlm3_chats_through_its_sentencepiece_model(saved, tmp_path):
    shutil.copytree(saved("llama3")[1], tmp_path, dirs_exist_ok=True)
    tiny.write_sentencepiece(tmp_path, vocab_size=340, user_defined_symbols=["<|im_end|>", "<|im_start|>"])
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    start, end = pieces.piece_to_id(["<|im_start|>", "<|im_end|>"])
    edit_json(tmp_path / "config.json", model_type="internlm3")
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, end])
    edit_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="InternLM3Tokenizer",
        add_bos_token=True,
        add_prefix_space=True,
        bos_token="<s>",
        additional_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template="{{ bos_token }}" + tiny.CHATML,
    )
    with open_pipeline(tmp_path, session_len=128) as pipe:
        # The authors' tokenizer encodes each text between special tokens by itself.
        user, newline, assistant = pieces.encode(["user\nDescribe a river.", "\n", "assistant\n"])
        assert encode(pipe, "Describe a river.") == [1, start, *user, end, *newline, start, *assistant]
        response = pipe("Describe a river.", GenerationConfig(max_new_tokens=4, logit_bias={end: 100}))
        assert (response.finish_reason, response.text) == ("stop", "")


def test_the_quantiser_calibrates_with_the_window_and_the_amplitude(device, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0, "num_hidden_layers": 1}
    source = save_model(sharp_model("qwen3", rope_parameters=YARN, **window), tmp_path / "source")
    tiny.write_byte_level(source)
    (tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS * 20))
    settings = {"w_group_size": 32, "calib_samples": 4, "calib_dataset": str(tmp_path / "text.txt")}
    written = set()
    for step, fields in enumerate([{}, {"sliding_window": 4096}, {"rope_parameters": YARN | {"attention_factor": 1}}]):
        edit_json(source / "config.json", **fields)
        quantized(source, tmp_path / str(step), device, **settings)
        written.add(b"".join(file.read_bytes() for file in sorted((tmp_path / str(step)).glob("*.safetensors"))))
    assert len(written) == 3


def test_yarn_extends_the_context(saved):
    with open_engine(saved("qwen3-yarn")[1], session_len=0) as engine:
        assert engine.info.session_len == 256


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen2-window", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "for each of the 4 layers"),
        ("qwen3-yarn", {"rope_parameters": {"attn_factor": 0.8}}, "attn_factor` is 0.8"),
        ("qwen3-yarn", {"rope_parameters": {"beta_fast": 0.5}}, "at least `beta_slow`"),
        ("qwen3", {"model_type": "olmo2"}, r"olmo2.*mistral \(MistralForCausalLM\).*qwen3"),
        ("qwen3", {"model_type": "mistral"}, "k_norm.weight` and 3 more have no place"),
    ],
)
def test_what_cannot_run_is_refused_by_name(name, overrides, message, saved):
    with (
        pytest.raises(CheckpointError, match=message),
        open_engine(saved(name)[1], config_overrides=json.dumps(overrides)),
    ):
        pass

"""Phi-4 and Phi-4-mini give transformers' logits, also where LongRoPE changes its factors."""

import copy
import functools
import json
import math

import pytest
import torch

from support import checkpoint_tokenizers as tiny
from support.checkpoints import SCORE_SPREAD
from support.edited_checkpoints import PROMPT, edited, logits_of
from support.images import encode, open_pipeline
from support.matching import (
    DECODE_STEPS,
    MEAN_KL_LIMITS,
    Run,
    assert_match,
    divergences,
    generate,
    kl_limit,
    open_engine,
    random_prompts,
)
from support.quantized_models import Fp8, Int4, save_quantized
from support.quantizing import mean_kl, quantized
from support.requests import make_request
from support.requests import run as run_requests
from support.saved_models import AWKWARD, save_model, sharp_model
from support.text_folders import edit_json
from tailrace import CheckpointError, GenerationConfig, InvalidArgumentError

SHORT = 128
LONG_ROPE = {"type": "longrope", "short_factor": [1.1, 1.0] * 24, "long_factor": [1.1**pair for pair in range(48)]}
COMMON = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "hidden_size": 384}
MINI = {
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "partial_rotary_factor": 0.75,
    "rope_scaling": LONG_ROPE,
    "original_max_position_embeddings": SHORT,
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
MODELS = {
    "phi-4": (torch.bfloat16, {"rope_theta": 250000.0}, None),
    "window": (torch.float16, {"sliding_window": 37}, None),
    "mini": (torch.float16, MINI, None),
    "mini-gptq": (torch.float16, MINI, Int4("gptq", scatter="alike")),
    "mini-int4": (torch.float16, MINI, Int4("compressed-tensors", symmetric=True)),
    "mini-fp8": (torch.float16, MINI, Fp8("fp8", "block")),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(name):
        dtype, fields, scheme = MODELS[name]
        model, folder = sharp_model("phi3", dtype, **COMMON | fields), tmp_path_factory.mktemp(name)
        # Queries and keys get the usual spread of scores, to which LongRoPE's amplitude adds.
        gain = math.sqrt(SCORE_SPREAD) / model.model.rotary_emb.attention_scaling
        for layer in model.model.layers:
            both = layer.self_attn.qkv_proj.weight[: -model.config.num_key_value_heads * model.config.head_dim]
            both.copy_((gain * both).to(dtype))
        if scheme:
            save_quantized(model, folder, scheme, dtype)
        else:
            save_model(model, folder, dtype)
        # As published: transformers 4's fields, and no `head_dim`.
        config = json.loads((folder / "config.json").read_text()) | fields
        del config["rope_parameters"], config["head_dim"]
        (folder / "config.json").write_text(json.dumps(config))
        tiny.write_byte_level(folder)
        return model, folder

    return model_and_folder


def run(engine):
    """The second is as long as the mini's short factors go."""
    return generate(engine, random_prompts([50, SHORT - DECODE_STEPS - 1], AWKWARD["vocab_size"]))


@pytest.mark.parametrize(("name", "tp"), [*((name, 1) for name in MODELS), ("phi-4", 2), ("mini", 3), ("mini-fp8", 3)])
def test_matches_transformers(name, tp, device, saved):
    model, folder = saved(name)
    with open_engine(folder, device, session_len=SHORT, tp=tp, devices=[0] * tp) as engine:
        assert engine.info.family == "phi3"
        assert_match(model, run(engine), kl_limit(engine, device))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("window", {"sliding_window": None}),
        ("mini", {"rope_scaling": None}),
        ("mini", {"rope_scaling": {"factor": 4.0}}),
        ("mini", {"rope_scaling": {"attention_factor": 1.1}}),
        ("mini", {"max_position_embeddings": 512}),
        ("mini", {"partial_rotary_factor": 1, "rope_scaling": {"short_factor": [1] * 64, "long_factor": [2] * 64}}),
    ],
    ids=["window", "amplitude", "factor", "attention_factor", "lengths", "partial_rotary_factor"],
)
def test_each_field_counts(name, overrides, saved):
    model, folder = saved(name)
    with open_engine(folder, session_len=SHORT, config_overrides=json.dumps(overrides)) as engine:
        assert all(rows.mean() > MEAN_KL_LIMITS["bfloat16"] for rows in divergences(model, run(engine)))


def test_a_sequence_that_outgrows_the_short_factors_starts_again(device, saved, tmp_path):
    model, _ = saved("mini")
    folder = save_model(model, tmp_path)  # With transformers 5's fields.
    limit, [text] = MEAN_KL_LIMITS["float16"], random_prompts([SHORT + 1], AWKWARD["vocab_size"])
    with open_engine(folder, device, session_len=0, cache_max_entry_count=64) as engine:
        assert engine.info.context_limit == 4096
        *crossing, long = generate(engine, [text[: SHORT - 16], text[:SHORT], text])
    assert_match(model, [long], limit)
    for one in crossing:
        assert divergences(model, [Run(0, one.tokens[:SHORT], one.logits[:SHORT])])[0].mean() < limit
        assert divergences(model, [one])[0][SHORT:].mean() < limit
    refusal = pytest.raises(InvalidArgumentError, match=r"rope_scaling_factor is 2")
    with refusal, open_engine(folder, session_len=0, rope_scaling_factor=2):
        pass


def test_a_restart_ignores_drafts_and_serves_the_next_turn(saved):
    [text] = random_prompts([20], AWKWARD["vocab_size"])
    fields = {"max_new_tokens": 90, "logprobs": 0, "temperature": 0.0, "allowed_token_ids": [7, 8]}
    requests = [make_request((text * 7)[:length], **fields) for length in (105, 106, 107, 108)]
    with open_engine(saved("mini")[1], speculative_method="none") as engine:
        expected = [(one.token_ids, one.logprobs) for one in run_requests(engine, *requests)]
    with open_engine(saved("mini")[1], enable_prefix_caching=True, fixed_drafts=True) as engine:
        assert [(one.token_ids, one.logprobs) for one in run_requests(engine, *requests)] == expected
        assert engine.stats().accepted_drafts > 0
        [later] = run_requests(engine, make_request((text * 7)[:105] + expected[0][0][:-1], max_new_tokens=1))
        assert later.cached_tokens == 192


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"short_factor": [1.0] * 47 + [0]}, "short_factor` is .*positive"),
        ({"long_factor": [1.0] * 64}, "long_factor` is .*each of the 48 pairs"),
        ({"short_factor": "none"}, "short_factor` is .*a list of numbers"),
        ({"type": "linear"}, 'type` is "linear"'),
        ({"original_max_position_embeddings": 64}, "is 64, but .* is 128"),
    ],
)
def test_what_cannot_run_is_refused_by_name(scaling, message, saved):
    overrides = json.dumps({"rope_scaling": scaling})
    with pytest.raises(CheckpointError, match=message), open_engine(saved("mini")[1], config_overrides=overrides):
        pass


def test_an_adapter_of_the_fused_linears_matches_peft(device, saved, tmp_path):
    import peft

    model, folder = saved("mini")
    before = model(torch.tensor([PROMPT])).logits[0]
    settings = peft.LoraConfig(r=8, target_modules=["qkv_proj", "o_proj", "gate_up_proj", "down_proj"])
    adapted = peft.get_peft_model(copy.deepcopy(model), settings).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, values in adapted.named_parameters():
        if "lora_" in name:
            values.copy_(0.6 * torch.randn(values.shape, generator=generator) / math.sqrt(values.shape[1]))
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    found = logits_of(folder, device, str(tmp_path), session_len=SHORT, tp=2, devices=[0, 0])
    assert mean_kl(adapted(torch.tensor([PROMPT])).logits[0], found) < MEAN_KL_LIMITS["float16"]
    assert mean_kl(before, found) > 0.1


def test_the_quantiser_keeps_the_fused_linears(device, saved, tmp_path):
    model, folder = saved("mini")
    # The quantiser's check needs the published context.
    amplitude = {"attention_factor": model.model.rotary_emb.attention_scaling}
    folder = edited(folder, tmp_path / "source", {"original_max_position_embeddings": 4096, "rope_scaling": amplitude})
    (tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS * 20))
    settings = {"w_group_size": 32, "calib_samples": 4, "calib_dataset": str(tmp_path / "text.txt")}
    result = quantized(folder, tmp_path / "awq", device, **settings).folder
    found = logits_of(result, device, session_len=SHORT, model_format="awq")
    assert mean_kl(model(torch.tensor([PROMPT])).logits[0], found) < 0.5


def test_a_turn_ends_at_a_token_that_only_the_generation_config_names(saved, tmp_path):
    """The mini's tokenizer and config name the end of a text alone, and its template builds tags from the roles."""
    import transformers

    save_model(saved("mini")[0], tmp_path)
    tiny.write_byte_level(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    tags = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    tokenizer.add_tokens([transformers.AddedToken(tag, rstrip=True, special=True) for tag in tags])
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else eos_token }}"
    )
    tokenizer.save_pretrained(tmp_path)
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    edit_json(tmp_path / "generation_config.json", eos_token_id=[end, tokenizer.eos_token_id])
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Describe a river."}]
    with open_pipeline(tmp_path, session_len=SHORT) as pipe:
        assert encode(pipe, chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        response = pipe(chat, GenerationConfig(max_new_tokens=4, logit_bias={end: 100}))
        assert (response.finish_reason, response.text) == ("stop", "")

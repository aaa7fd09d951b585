"""Every family, format and RoPE scaling gives transformers' logits, on every device."""

import functools
import json

import pytest
import torch

from support.checkpoints import Recipe, reference_model, write_checkpoint
from support.matching import (
    MEAN_KL_LIMITS,
    assert_match,
    divergences,
    generate,
    kl_limit,
    open_engine,
    random_prompts,
)

# Decoding from here crosses the edge of the first page, and of the second.
PROMPT_LENGTHS = [50, 110]
DYNAMIC = {"type": "dynamic", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

RECIPES = {
    "llama-fp16-tied": Recipe(tied=True),
    "llama-bf16-biased": Recipe(dtype="bfloat16", biased=True, head_dim=128, shards=3),
    "llama-f32": Recipe(dtype="float32"),
    "llama-awq32": Recipe(group_size=32, biased=True),
    "qwen2-bf16": Recipe("qwen2", "bfloat16", tied=True),
    "qwen2-awq64": Recipe("qwen2", group_size=64, shards=2),
    "internlm2-bf16": Recipe("internlm2", "bfloat16", hidden_size=384, heads=6, shards=4),
    "internlm2-awq128": Recipe("internlm2", group_size=128, hidden_size=512, head_dim=128, biased=True),
    "glm4-bf16": Recipe("glm4", "bfloat16", head_dim=128, shards=2),
    "glm4-awq128": Recipe("glm4", group_size=128, biased=True),
    "llama-gptq128": Recipe(group_size=128, packing="gptq"),
    "internlm2-gptq_v2-32": Recipe("internlm2", group_size=32, packing="gptq_v2", biased=True),
    "rope-linear": Recipe(rope_scaling={"type": "linear", "factor": 4.0}),
    # One prompt is within the trained length and the other beyond it.
    "rope-dynamic": Recipe("internlm2", positions=64, rope_scaling=DYNAMIC),
    "rope-llama3": Recipe(rope_scaling=LLAMA3),
    "spikes-fp16": Recipe(spiked=True),
    "spikes-bf16": Recipe("glm4", "bfloat16", spiked=True),
    "spikes-awq": Recipe("internlm2", group_size=128, spiked=True),
}

# Between them: 1, 3, 7 and 16 query heads to a KV head, both head sizes, and widths that no tile divides.
EDGE_RECIPES = {
    "llama-fp16": Recipe(hidden_size=576, heads=9, kv_heads=3, intermediate_size=320, tied=True),
    "qwen2-awq64": Recipe("qwen2", group_size=64, hidden_size=448, heads=7, kv_heads=1, intermediate_size=320),
    "internlm2-awq128": Recipe("internlm2", group_size=128, heads=2, kv_heads=2, head_dim=128),
    "glm4-bf16": Recipe("glm4", "bfloat16", hidden_size=128, heads=16, kv_heads=1, head_dim=128),
}
EDGE_SEQUENCES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257]
EDGE_PROMPTS = [*EDGE_SEQUENCES, 63, 127, 512, 513, 1024, 1100, 2100]

reference_for = functools.cache(reference_model)


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return functools.cache(lambda recipe: write_checkpoint(tmp_path_factory.mktemp(recipe.family), recipe))


def check(folder, recipe, device, **settings):
    """Returns the engine's description."""
    with open_engine(folder, device, **settings) as engine:
        runs = generate(engine, random_prompts(PROMPT_LENGTHS, recipe.vocabulary))
        assert_match(reference_for(recipe), runs, kl_limit(engine, device))
        return engine.info


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_matches_transformers(recipe, device, folder_for):
    info = check(folder_for(recipe), recipe, device)
    assert info.family == recipe.family
    assert info.model_format == (recipe.packing.removesuffix("_v2") if recipe.group_size else "hf")
    assert info.dtype == ("bfloat16" if recipe.dtype == "bfloat16" else "float16")


@pytest.mark.parametrize(("name", "dtype"), [("glm4-bf16", "float16"), ("internlm2-awq128", "bfloat16")])
def test_runs_in_the_other_16_bit_type(name, dtype, device, folder_for):
    assert check(folder_for(RECIPES[name]), RECIPES[name], device, dtype=dtype).dtype == dtype


@pytest.mark.parametrize("recipe", EDGE_RECIPES.values(), ids=EDGE_RECIPES)
def test_matches_at_every_edge(recipe, device, folder_for):
    # The edges are those of a GPU's tiles and graphs, so a few serve for the CPU.
    sequences, lengths = ([9], [1, 129]) if device == "cpu" else (EDGE_SEQUENCES, EDGE_PROMPTS)
    settings = {"session_len": 2200, "max_batch_size": 257, "max_prefill_token_num": 4096, "cache_max_entry_count": 600}
    with open_engine(folder_for(recipe), device, **settings) as engine:
        limit = kl_limit(engine, device)
        # Most prompts are short, to spare the reference; every eighth sequence decodes across a page's edge.
        batches = [[3 + i % 5 if i % 8 else 40 + i % 23 for i in range(count)] for count in sequences]
        for batch in batches + [[length] for length in lengths]:
            runs = generate(engine, random_prompts(batch, recipe.vocabulary))
            for alike in (runs[::8], [run for i, run in enumerate(runs) if i % 8]):
                if alike:
                    assert_match(reference_for(recipe), alike, limit)


@pytest.mark.parametrize("head_dim", [32, 80])
def test_the_cpu_runs_other_head_dims(head_dim, folder_for):
    recipe = Recipe(head_dim=head_dim)
    check(folder_for(recipe), recipe, "cpu")


def test_opens_what_transformers_saves(tmp_path):
    recipe = RECIPES["rope-llama3"]
    reference_for(recipe).save_pretrained(tmp_path, max_shard_size="1MB")
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    check(tmp_path, recipe, "cpu")


@pytest.mark.parametrize(
    "settings", [{"rope_scaling_factor": 4.0}, {"config_overrides": json.dumps({"rope_scaling": DYNAMIC})}], ids=str
)
def test_options_switch_on_dynamic_ntk(settings, folder_for):
    check(folder_for(Recipe("internlm2", positions=64)), RECIPES["rope-dynamic"], "cpu", **settings)


@functools.cache
def load_smollm2(folder):
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    text = (
        "<|im_start|>system\nYou are a helpful assistant who answers in full sentences.<|im_end|>\n<|im_start|>user\n"
        "Describe a river, from its source in the hills to the sea, and name the capital of France.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_real_smollm2_matches(dtype, device, smollm2):
    reference, prompt = load_smollm2(smollm2)
    assert 32 < len(prompt) < 64
    with open_engine(smollm2, device, dtype=dtype) as engine:
        assert_match(reference, generate(engine, [prompt]), kl_limit(engine, device))


def mispair_rope(attention):
    for projection in (attention.q_proj, attention.k_proj):
        for values in (projection.weight, projection.bias):
            values.copy_(values.unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2).clone())


def swap_kv_heads(attention):
    for projection in (attention.k_proj, attention.v_proj):
        for values in (projection.weight, projection.bias):
            values.copy_(values.roll(64, 0))


def drop_a_bias(attention):
    attention.k_proj.bias.zero_()


@pytest.mark.parametrize("mistake", [mispair_rope, swap_kv_heads, drop_a_bias])
def test_a_mistake_in_one_layer_breaks_the_match(mistake, folder_for):
    recipe = RECIPES["qwen2-bf16"]
    with open_engine(folder_for(recipe)) as engine:
        runs = generate(engine, random_prompts(PROMPT_LENGTHS, recipe.vocabulary))
    reference = reference_model(recipe)
    mistake(reference.model.layers[-1].self_attn)
    assert all(rows.mean() > max(MEAN_KL_LIMITS.values()) for rows in divergences(reference, runs))

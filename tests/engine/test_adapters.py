"""Adapters give PEFT's logits, alone and mixed in one batch, on every device."""

import copy

import numpy as np
import pytest
import torch

from support.adapters import (
    STRENGTH,
    changed_reference,
    linear_shapes,
    random_half,
    reference_for,
    weight_changes,
    write_adapter,
)
from support.checkpoints import Recipe, write_checkpoint
from support.images import blotches, encode, image_part, open_pipeline, user
from support.matching import (
    DECODE_STEPS,
    MEAN_KL_LIMITS,
    Run,
    assert_match,
    divergences,
    kl_limit,
    open_engine,
    random_prompts,
)
from support.quantized_models import Fp8, Int4, save_quantized
from support.requests import make_request, run
from support.saved_models import sharp_model
from support.saved_vision_models import QwenRecipe, qwen_model, write_qwen
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from support.vision_references import VisionReference
from tailrace import GenerationConfig

AWKWARD = Recipe(hidden_size=192, heads=3, kv_heads=1, intermediate_size=328, layers=3)
PEFT_SETTINGS = {
    "plain": {"r": 5, "lora_alpha": 7, "target_modules": "all-linear", "lora_dropout": 0.1},
    "rslora": {"r": 19, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]},
    "patterns": {
        "r": 3,
        "target_modules": r".*\.(k|o|gate|down)_proj",
        "rank_pattern": {"k_proj": 9, r"^model\.layers\.[02]\.mlp\.down_proj": 1, "proj": 50},
        "alpha_pattern": {"layers.1.mlp.gate_proj": 2.5, "(o|k)_proj": 30},
    },
    "layers": {"r": 1, "target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [0, 2]},
}
# Each adapter's rank, the ends of its linears' names, and its type.
MIXED = {
    "all": (16, ".*", torch.float32),
    "attention": (3, "[kv]_proj|wqkv|query_key_value", torch.bfloat16),
    "mlp": (40, r"1\..*(up_proj|down_proj|w2|w3|4h|4h_to_h)", torch.float16),
}
RECIPES = {
    "llama-fp16": Recipe(biased=True),
    "qwen2-awq64": Recipe("qwen2", group_size=64, hidden_size=448, heads=7, kv_heads=1, intermediate_size=320),
    "internlm2-bf16": Recipe("internlm2", "bfloat16", hidden_size=384, heads=6),
    "internlm2-gptq32": Recipe("internlm2", group_size=32, packing="gptq"),
    "glm4-fp16": Recipe("glm4", head_dim=128),
}


def generate(engine, names, lengths):
    """A run for each adapter's name, all in one batch."""
    prompts = random_prompts(lengths, engine.info.vocab_size)
    fields = {"max_new_tokens": DECODE_STEPS + 1, "temperature": 1.0, "output_logits": "all"}
    requests = [make_request(prompt, adapter_name=name, **fields) for name, prompt in zip(names, prompts, strict=True)]
    updates = run(engine, *requests)
    assert [update.error_message for update in updates] == [""] * len(names)
    pairs = zip(prompts, updates, strict=True)
    return [Run(len(prompt), prompt + update.token_ids[:-1], np.array(update.logits)) for prompt, update in pairs]


def trained(model, **settings):
    """As PEFT wraps it, with random weights in place of training's."""
    import peft

    wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(3)
    for layer in lora_layers(wrapped).values():
        for half, gain in ((layer.lora_A, 1), (layer.lora_B, STRENGTH / layer.scaling["default"])):
            half["default"].weight.data = random_half(half["default"].weight.shape, gain, generator)
    return wrapped


def lora_layers(wrapped):
    return {name: layer for name, layer in wrapped.base_model.model.named_modules() if hasattr(layer, "lora_A")}


def mixed_adapters(folder, recipe):
    return {name: write_adapter(folder / name, recipe, *settings) for name, settings in MIXED.items()}


@pytest.mark.filterwarnings("ignore:The following rank_pattern keys")  # "proj" is no whole part of a name.
def test_adapters_that_peft_saves_give_its_logits(tmp_path):
    base = reference_for(AWKWARD)
    models = {name: trained(copy.deepcopy(base), **settings) for name, settings in PEFT_SETTINGS.items()}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name, safe_serialization=name != "layers")
    folder = write_checkpoint(tmp_path / "model", AWKWARD)
    with open_engine(folder, adapters={name: tmp_path / name for name in models}, max_batch_size=5) as engine:
        *runs, plain = generate(engine, [*models, ""], [50, 41, 37, 60, 45])
        limit = kl_limit(engine, "cpu")
    assert_match(base, [plain], limit)
    for model, adapted in zip(models.values(), runs, strict=True):
        assert_match(model, [adapted], limit)
        assert divergences(base, [adapted])[0].mean() > 100 * limit


@pytest.mark.parametrize(
    "scheme",
    [Int4("gptq", scatter="alike"), Int4("compressed-tensors", 32), Fp8("fp8", "block")],
    ids=["desc_act", "compressed", "fp8"],
)
def test_other_weight_formats_take_adapters(scheme, tmp_path):
    base = sharp_model("qwen3")
    folder = save_quantized(base, tmp_path, scheme, torch.float16)
    model = trained(base, r=6, target_modules="all-linear")
    model.save_pretrained(tmp_path / "adapter")
    with open_engine(folder, adapters={"a": tmp_path / "adapter"}, devices=[0, 0]) as engine:
        limit = MEAN_KL_LIMITS["float16"] if isinstance(scheme, Fp8) else kl_limit(engine, "cpu")
        assert_match(model, generate(engine, ["a"], [40]), limit)


def test_peft_may_nest_a_vision_models_decoder_in_another_way_than_its_files(tmp_path):
    recipe = QwenRecipe()
    model = trained(qwen_model(recipe), r=4, target_modules=r".*language_model.*_proj")
    model.save_pretrained(tmp_path / "adapter")
    with open_engine(write_qwen(tmp_path / "model", recipe), adapters={"a": tmp_path / "adapter"}) as engine:
        [adapted] = generate(engine, ["a"], [40])
    expected = model(input_ids=torch.tensor([adapted.tokens])).logits[0].detach()
    np.testing.assert_allclose(adapted.logits, expected, atol=0.05)


@pytest.mark.parametrize(
    "recipe", [Recipe("internlm2", hidden_size=384, heads=6), Recipe("glm4")], ids=["wqkv", "glm4"]
)
def test_fused_linears_change_as_peft_says(recipe, tmp_path):
    """transformers lacks these layouts, so PEFT wraps bare linears that have their names."""
    linears = torch.nn.Module()
    for name, (outputs, inputs) in linear_shapes(recipe).items():
        holder, (*path, last) = linears, name.split(".")
        for step in path:
            if not hasattr(holder, step):
                holder.add_module(step, torch.nn.Module())
            holder = getattr(holder, step)
        holder.add_module(last, torch.nn.Linear(inputs, outputs))
    model = trained(linears, r=6, target_modules=list(linear_shapes(recipe)))
    model.save_pretrained(tmp_path / "adapter")
    changes = {name: layer.get_delta_weight("default").detach() for name, layer in lora_layers(model).items()}
    with open_engine(write_checkpoint(tmp_path / "model", recipe), adapters={"a": tmp_path / "adapter"}) as engine:
        assert_match(changed_reference(recipe, changes), generate(engine, ["a"], [50]), kl_limit(engine, "cpu"))


def test_peft_agrees_with_the_reference_used_below(tmp_path):
    import peft

    folder = write_adapter(tmp_path, AWKWARD, 7, "[qkv]_proj|down_proj")
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(reference_for(AWKWARD)), folder)
    ours = changed_reference(AWKWARD, weight_changes(folder))
    tokens = torch.tensor(random_prompts([40], AWKWARD.vocabulary))
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_mixed_batch_matches_at_any_tp(recipe, device, tmp_path):
    adapters = mixed_adapters(tmp_path, recipe)
    references = {name: changed_reference(recipe, weight_changes(at)) for name, at in adapters.items()}
    references[""] = reference_for(recipe)
    folder = write_checkpoint(tmp_path / "model", recipe)
    batches = [[*references]]
    if device == "cuda":  # One CUDA graph serves the second and third, and the fourth has its own.
        batches += [["all", "all"], ["mlp", ""], ["", ""], ["attention"], [*references, "all"] * 8]
    for ranks in (1, 3):
        settings = {"adapters": adapters, "devices": [0] * ranks, "max_batch_size": 40, "cache_max_entry_count": 100}
        with open_engine(folder, device, **settings) as engine:
            for names in batches:
                runs = generate(engine, names, [40 + 7 * index % 23 for index in range(len(names))])
                for name in set(names):
                    own = [each for each, its in zip(runs, names, strict=True) if its == name]
                    assert_match(references[name], own, kl_limit(engine, device))


@pytest.mark.parametrize("name", ["llama-fp16", "qwen2-awq64"])
def test_a_request_has_the_same_bits_alone(name, device, tmp_path):
    recipe = RECIPES[name]
    adapters = mixed_adapters(tmp_path, recipe)
    names = [*adapters, "", "all"]
    prompts = random_prompts([70, 3, 20, 33, 1], recipe.vocabulary)

    def logits(engine, indices):
        fields = {"max_new_tokens": 4, "output_logits": "all"}
        requests = [make_request(prompts[index], adapter_name=names[index], **fields) for index in indices]
        return [np.array(update.logits) for update in run(engine, *requests)]

    folder = write_checkpoint(tmp_path / "model", recipe)
    with open_engine(folder, device, adapters=adapters, batch_invariant=True, max_prefill_token_num=50) as engine:
        for index, together in enumerate(logits(engine, range(len(names)))):
            np.testing.assert_array_equal(together, logits(engine, [index])[0], err_msg=f"request {index}")


def test_the_prefix_cache_tells_adapters_apart(tmp_path):
    recipe = RECIPES["llama-fp16"]
    adapters = mixed_adapters(tmp_path, recipe)
    [prompt] = random_prompts([140], recipe.vocabulary)
    with open_engine(
        write_checkpoint(tmp_path / "model", recipe), adapters=adapters, enable_prefix_caching=True
    ) as engine:
        requests = [
            make_request(prompt, adapter_name=name, max_new_tokens=3, logprobs=0) for name in ["", *adapters] * 2
        ]
        updates = [run(engine, request)[0] for request in requests]
    assert [update.cached_tokens for update in updates] == [0] * 4 + [128] * 4
    assert [update.logprobs for update in updates[:4]] == [update.logprobs for update in updates[4:]]
    assert len({tuple(update.logprobs) for update in updates}) == 4


def test_a_vision_model_adapts_its_image_rows_too(device, tmp_path):
    recipe = VisionRecipe("300m", Recipe("internlm2"))
    prefix = "language_model.base_model.model."  # InternVL's trainer wraps the decoder alone.
    adapter = write_adapter(tmp_path / "adapter", recipe.decoder, 8, prefix=prefix)
    image = blotches(0, (100, 110))
    prompt = [user("What is <IMAGE_TOKEN>?", image_part(image, max_dynamic_patch=1))]
    config = GenerationConfig(max_new_tokens=9, ignore_eos=True, output_logits="all")
    with open_pipeline(write_vision_checkpoint(tmp_path / "model", recipe), device, adapters={"a": adapter}) as pipe:
        response, ids = pipe(prompt, config, adapter_name="a"), encode(pipe, prompt)
        limit = kl_limit(pipe._runner.engine, device)
    reference = VisionReference(recipe)
    reference.decoder = changed_reference(recipe.decoder, weight_changes(adapter, prefix))
    reference.show([place for place, token in enumerate(ids) if token == 0], [(image, 1)])
    assert_match(reference, [Run(len(ids), ids + response.token_ids[:-1], response.logits.numpy())], limit)

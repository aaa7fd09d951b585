"""What the quantiser writes: it is plain AWQ or GPTQ, close to the original, and the original itself if unrounded."""

import copy
import functools
import json
import shutil
import statistics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quantize as benchmark
from quantized_weights import load_unpacked, quantize_as_lmdeploy, unpacked
from support.checkpoints import Recipe, checkpoint_tensors, reference_model, write_checkpoint, write_tensors
from support.gpus import needs_gpu
from support.images import blotches, encode, image_part, open_pipeline, photograph, user
from support.matching import assert_match, generate, kl_limit, open_engine, random_prompts
from support.quantizing import contents, mean_kl, quantized
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import GenerationConfig, Tokenizer, _core
from tailrace.lite._comparison import compare
from tailrace.lite._running import Hardware
from tailrace.text.vocabulary import load_vocabulary

FAMILIES = {
    "llama": Recipe("llama", biased=True, kv_heads=4),
    "qwen2": Recipe("qwen2", "bfloat16", tied=True),
    "internlm2": Recipe("internlm2", biased=True, shards=2),
    "glm4": Recipe("glm4", biased=True),
    "xcomposer2-4khd": VisionRecipe("4khd", Recipe("internlm2", shards=2)),
    "xcomposer2d5": VisionRecipe("2.5", Recipe("internlm2")),
    "internvl2": VisionRecipe("300m", Recipe("qwen2")),
}
# The scaled weights are float32. A GPU rounds them, and its activations, to 16 bits.
SAME_KL = {"cpu": 1e-5, "float16": 0.0004, "bfloat16": 0.006}


@pytest.fixture(scope="module")
def source_for(tmp_path_factory):
    def write(recipe):
        writer = write_vision_checkpoint if isinstance(recipe, VisionRecipe) else write_checkpoint
        return writer(tmp_path_factory.mktemp("source"), recipe)

    return functools.cache(write)


def text_logits(folder, device):
    """After an image, if the model takes them."""
    # Under bfloat16 a CPU may round its activations too.
    with open_pipeline(folder, device, **({"dtype": "float16"} if device == "cpu" else {})) as pipe:
        image = [image_part(blotches(0), max_dynamic_patch=1)] * (pipe._runner.info.vision is not None)
        prompt = [user(*image, "Tell me all that you can of this river, and of the towns along it.")]
        response = pipe(prompt, GenerationConfig(max_new_tokens=1, output_logits="all"))
        assert response.finish_reason != "error", response.error_message
        after = max((place for place, token in enumerate(encode(pipe, prompt)) if token == 0), default=0)
        return response.logits[after:], SAME_KL["cpu" if device == "cpu" else pipe._runner.info.dtype]


@pytest.mark.parametrize("name", FAMILIES)
def test_scaling_alone_changes_nothing(source_for, tmp_path, device, name):
    source = source_for(FAMILIES[name])
    quantized(source, tmp_path, device, format="unrounded")
    expected, limit = text_logits(source, device)
    assert mean_kl(expected, text_logits(tmp_path, device)[0]) < limit


def test_the_lora_must_be_scaled_too(source_for, tmp_path):
    """As LMDeploy leaves it, it breaks the limit above. That also shows that the scaling is not empty."""
    source = source_for(FAMILIES["xcomposer2-4khd"])
    quantized(source, tmp_path, format="unrounded")
    original = {name: tensor for file in source.glob("*.bin") for name, tensor in torch.load(file).items()}
    tensors = unpacked(tmp_path) | {name: tensor for name, tensor in original.items() if "Plora" in name}
    write_tensors(tmp_path, tensors, shards=1)
    expected, limit = text_logits(source, "cpu")
    assert mean_kl(expected, text_logits(tmp_path, "cpu")[0]) > 30 * limit


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Recipe(biased=True), {}),
        (Recipe(spiked=True), {"w_group_size": 32}),
        (Recipe("qwen2", "bfloat16", tied=True), {"w_group_size": 64, "w_sym": True, "dtype": "bfloat16"}),
        (Recipe(biased=True), {"format": "gptq"}),
    ],
    ids=["awq", "spiked", "symmetric", "gptq"],
)
def test_transformers_reads_the_files_alike_and_they_beat_lmdeploy_s(source_for, tmp_path, device, recipe, settings):
    outcome = quantized(source_for(recipe), tmp_path, device, calib_samples=48, **settings)
    original = reference_model(recipe)
    ours, theirs = copy.deepcopy(original), copy.deepcopy(original)
    load_unpacked(ours, tmp_path)
    with open_engine(tmp_path, device) as engine:
        assert (engine.info.model_format, engine.info.dtype) == (settings.get("format", "awq"), recipe.dtype)
        assert_match(ours, generate(engine, random_prompts([70], recipe.vocabulary)), kl_limit(engine, device))

    quantize_as_lmdeploy(theirs, torch.tensor(outcome.samples), settings.get("w_group_size", 128))
    # Like any text, the samples hold none of the ids that pad the embeddings.
    tokens = torch.tensor(random_prompts([128] * 8, load_vocabulary(tmp_path).codec.size))
    own_kl, their_kl = (mean_kl(original(tokens).logits, model(tokens).logits) for model in (ours, theirs))
    # Random weights leave little to gain, and LMDeploy's zero points are always free.
    assert own_kl < (0.97 if {"w_sym", "format"} & set(settings) else 0.85) * their_kl


@pytest.mark.parametrize("name", ["glm4", "xcomposer2d5", "internvl2"])
def test_fused_linears_and_calibration_with_images(source_for, tmp_path, device, name):
    source = source_for(FAMILIES[name])
    (source / "modeling.py").write_text("raise SystemExit('only copied')")
    settings = {}
    if name != "glm4":
        blotches(1).save(tmp_path / "river.png")
        chat = [user(image_part("river.png", max_dynamic_patch=2), "What?"), {"role": "assistant", "content": "Water."}]
        settings["calib_dataset"] = tmp_path / "chats.jsonl"
        settings["calib_dataset"].write_text(json.dumps({"messages": chat}) + "\n" + json.dumps("A text. " * 40))
    outcome = quantized(source, tmp_path / "out", device, **settings)
    assert mean_kl(text_logits(source, device)[0], text_logits(outcome.folder, device)[0]) < 0.7
    assert contents(outcome.folder)["modeling.py"] == contents(source)["modeling.py"]
    config = json.loads((outcome.folder / "config.json").read_text())
    declared = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True}
    assert config.get("llm_config", config)["quantization_config"] == declared
    index = json.loads((outcome.folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index == {key: file.name for file in outcome.folder.glob("*.safetensors") for key in load_file(file)}
    if settings:
        assert len(outcome.samples[-1].pictures) > 0
        assert list(outcome.comparison.replies)[-1] == "a red square"


@pytest.mark.parametrize("samples", [0, 1])
def test_dead_channels_and_singular_statistics(source_for, tmp_path, device, samples):
    source = shutil.copytree(source_for(Recipe()), tmp_path / "source")
    tensors = checkpoint_tensors(Recipe())
    tensors["model.layers.0.input_layernorm.weight"][:130] = 0
    tensors["model.layers.0.mlp.up_proj.weight"][::2] = 0
    tensors["model.layers.0.self_attn.o_proj.weight"][:, :128] = 0
    tensors["model.layers.1.self_attn.v_proj.weight"][:] = 0
    tensors["model.layers.1.post_attention_layernorm.weight"][:] = 0
    write_tensors(source, tensors, shards=1)
    outcome = quantized(source, tmp_path / "out", device, calib_samples=samples, calib_seqlen=2)
    assert all(tensor.isfinite().all() for tensor in unpacked(outcome.folder).values())
    assert outcome.comparison.mean_kl < 0.3


def test_divergences_are_torch_s():
    generator = np.random.default_rng(0)
    first = generator.normal(0, 30, (50, 300)).astype(np.float32)
    second = np.pad(first + generator.normal(0, 5, first.shape).astype(np.float32), ((0, 0), (0, 7)))
    kls, agreements = _core.divergences(first, second)
    assert statistics.fmean(kls) == pytest.approx(mean_kl(first, second[:, :300]), rel=1e-5)
    assert agreements == (first.argmax(1) == second.argmax(1)).sum() < 50


def test_compare_gives_transformers_figures(source_for, tmp_path):
    recipes = Recipe(), Recipe(group_size=128)
    text = "The river rises in the hills, and reaches the sea after forty miles. " * 3
    (tmp_path / "river.txt").write_text(text)
    found = compare(*map(source_for, recipes), Hardware("cpu"), str(tmp_path / "river.txt"))
    tokens = torch.tensor([Tokenizer(source_for(Recipe())).encode(text.strip())])
    first, second = (reference_model(recipe)(tokens).logits[0] for recipe in recipes)
    assert found.tokens == len(first)
    assert found.mean_kl == pytest.approx(mean_kl(first, second), rel=0.05)
    assert found.top1_agreement == pytest.approx(np.mean(first.numpy().argmax(1) == second.numpy().argmax(1)), abs=0.05)


def test_compare_scores_the_text_after_an_image(source_for, tmp_path):
    source = source_for(FAMILIES["internvl2"])
    chat = [user(image_part(str(tmp_path / "river.png")), "What is this?")]
    blotches(1, (112, 112)).save(tmp_path / "river.png")
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    found = compare(source, source, Hardware("cpu"), str(tmp_path / "chats.jsonl"))
    with open_pipeline(source) as pipe:
        assert found.tokens == encode(pipe, chat)[::-1].index(0) + 1
    assert (found.mean_kl, found.top1_agreement) == (0, 1)


@pytest.mark.gpu
@needs_gpu
def test_a_real_model_beats_lmdeploy_s_default(smollm2, tmp_path):
    outcome = quantized(smollm2, tmp_path, "cuda", w_group_size=64, calib_samples=64, calib_seqlen=256)
    assert "Paris" in str(outcome)
    from pydoc_data.topics import topics

    texts = {"prose": "\n\n".join(topics.values())}
    [theirs], [ours] = benchmark.mean_kls(smollm2, tmp_path, "cuda", 64, texts).values()
    print(outcome, f"{ours=} {theirs=}")
    assert ours < 0.75 * theirs


@pytest.mark.gpu
@needs_gpu
def test_a_real_vision_model_still_sees(smolvlm, tmp_path):
    print(quantized(smolvlm, tmp_path, "cuda", w_group_size=64, calib_samples=64, calib_seqlen=256))
    with open_pipeline(tmp_path, "cuda") as pipe:
        assert "cat" in pipe(("What animal is this?", photograph("chelsea.png"))).text.lower()

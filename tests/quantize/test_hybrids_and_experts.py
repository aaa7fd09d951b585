"""The quantiser on delta nets, gated attention, mixtures of experts and DeepStack."""

import copy
import functools
import json
import math
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantized_weights import round_plainly, unpacked
from support.checkpoint_tokenizers import write_byte_level
from support.draft_traces import compare
from support.expert_checkpoints import routed_model, save_routed
from support.hybrid_checkpoints import FULL, LINEAR, Mtp, experts, hybrid_model, save_hybrid
from support.images import blotches, image_part, open_pipeline, user
from support.matching import assert_match, generate, kl_limit, open_engine, random_prompts
from support.quantizing import contents, interrupted, mean_kl, quantized
from support.requests import make_request, run
from support.saved_qwen3_vision import PROCESSOR, Qwen3Recipe, qwen3_model, write_qwen3
from support.saved_vision_models import ShownImages, run_with
from support.text_folders import edit_json
from tailrace import CheckpointError, OutOfMemoryError
from tailrace.lite import _comparison, _job
from tailrace.lite._running import Hardware

# Those that the tokenizer has, and so that calibration meets.
TOKENS = 300
PAIR = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
SMALL = {"hidden_size": 256, "num_attention_heads": 4}
QWEN = SMALL | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "intermediate_size": 128}
# The family, its fields, and how it is saved.
CASES = {
    "qwen3.5": ("qwen3_5_text", PAIR, {"dtype": torch.bfloat16, "body": "model.language_model."}),
    "qwen3.5-moe": ("qwen3_5_moe_text", PAIR | experts(5, 2), {"fused": True}),
    "next": ("qwen3_next", PAIR | experts(5, 2) | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}, {}),
    "mixtral": ("mixtral", SMALL | {"num_local_experts": 4, "intermediate_size": 128}, {"fused": True}),
    "qwen2-moe": ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 256, "mlp_only_layers": [0]}, {}),
    # More experts than are loaded at once.
    "qwen3-moe": ("qwen3_moe", QWEN | {"num_experts": 34, "num_hidden_layers": 1, "norm_topk_prob": True}, {}),
}
KEPT = ("gate.weight", "in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight")
MIXTRAL_NAMES = {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}


def build(name):
    family, fields, layout = CASES[name]
    model = (hybrid_model if "layer_types" in fields else routed_model)(
        family, layout.get("dtype", torch.float16), **fields
    )
    return model.eval()


def write(name, model, folder, **more):
    _, fields, layout = CASES[name]
    if "layer_types" in fields:
        save_hybrid(model, folder, **layout, **more)
    else:
        save_routed(model, folder, torch.float16, **layout)
    write_byte_level(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_and_model(name):
        model = build(name)
        return write(name, model, tmp_path_factory.mktemp("source")), model

    return folder_and_model


@pytest.fixture(autouse=True)
def _short_check(monkeypatch):
    """The quantiser's own check of its result would take most of the time."""
    monkeypatch.setattr(_comparison, "compare", functools.partial(_comparison.compare, count=2, length=32))


def stored(folder):
    return {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}


def declared(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def as_written(model, folder):
    """A copy of the model with the folder's weights. It fails unless the experts are stored one by one."""

    def usual(name):
        for old, new in (MIXTRAL_NAMES | {".language_model.": "."}).items():
            name = name.replace(old, new)
        return name

    tensors = {usual(name): values for name, values in unpacked(folder).items()}
    model = copy.deepcopy(model)
    for name, values in model.named_parameters():
        stem, _, part = usual(name).rpartition(".")
        if not stem.endswith("experts"):
            values.copy_(tensors[usual(name)])
            continue
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for expert, matrix in enumerate(values):
            matrix.copy_(torch.cat([tensors[f"{stem}.{expert}.{each}.weight"] for each in parts]))
    return model


def rounded_plainly(model, group_size=128):
    model = copy.deepcopy(model)
    for name, values in model.model.layers.named_parameters():
        if values.dim() > 1 and "conv1d" not in name and not name.endswith(KEPT):
            values.copy_(round_plainly(values.flatten(0, -2), group_size).view_as(values))
    return model


@torch.inference_mode()
def logits_of(model):
    return model(torch.tensor(random_prompts([64] * 8, TOKENS)), use_cache=False).logits


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "next", "qwen2-moe"])
def test_scaling_alone_changes_nothing(saved, tmp_path, device, name):
    source, model = saved(name)
    quantized(source, tmp_path, device, format="unrounded")
    assert mean_kl(logits_of(model), logits_of(as_written(model, tmp_path))) < 1e-8
    before, after = stored(source), stored(tmp_path)
    scaled = [key for key in before if key.endswith((*KEPT, "layernorm.weight", "linear_attn.norm.weight"))]
    assert [key for key in scaled if torch.allclose(before[key].float(), after[key], rtol=0.01)] == []


@pytest.mark.parametrize(
    ("name", "settings", "share"),
    [
        ("qwen3.5", {}, 0.75),
        ("qwen3.5", {"format": "gptq", "dtype": "bfloat16"}, 0.85),
        ("qwen3.5-moe", {}, 0.75),
        ("qwen3.5-moe", {"calib_samples": 0}, 1),
        ("next", {"format": "gptq"}, 0.85),
        ("mixtral", {}, 0.75),
        ("qwen2-moe", {"format": "gptq"}, 0.85),
        ("qwen3-moe", {}, 0.75),
    ],
    ids=str,
)
def test_transformers_reads_the_files_alike_and_they_beat_plain_rounding(
    saved, tmp_path, device, name, settings, share
):
    source, model = saved(name)
    quantized(source, tmp_path, device, **{"calib_samples": 32} | settings)
    ours = as_written(model, tmp_path)
    with open_engine(tmp_path, device) as engine:
        assert engine.info.model_format == settings.get("format", "awq")
        assert_match(ours, generate(engine, random_prompts([70], TOKENS)), kl_limit(engine, device))
    expected = logits_of(model)
    own_kl, plain_kl = (mean_kl(expected, logits_of(each)) for each in (ours, rounded_plainly(model)))
    assert own_kl < share * plain_kl

    tensors, config = stored(tmp_path), declared(tmp_path)
    assert (name == "mixtral") == ("model.layers.0.block_sparse_moe.experts.3.w3.qweight" in tensors)
    kept = {key.removesuffix(".weight") for key in tensors if key.endswith((*KEPT, "conv1d.weight"))}
    assert set(config["modules_to_not_convert"]) == kept | {"lm_head"}
    if config["quant_method"] == "gptq":
        modules = {key.rpartition(".")[0] for key in tensors}
        assert {each for each in modules if any(re.match(rule[2:], each) for rule in config["dynamic"])} == kept


@pytest.mark.parametrize("samples", [1, 16])
def test_experts_with_few_rows_or_none_are_no_worse_than_plainly_rounded(tmp_path, device, samples):
    """The tokenizer's tokens never choose expert 0, and but for two of them never expert 1."""
    model = build("qwen3.5-moe")
    embeddings = model.model.embed_tokens.weight
    embeddings[:, :2] = -4
    embeddings[[70, 75], 1] = 4
    source = write("qwen3.5-moe", model, tmp_path / "source")
    outcome = quantized(source, tmp_path / "out", device, calib_samples=samples)
    assert all(values.isfinite().all() for values in unpacked(outcome.folder).values())

    def mlp_inputs(tokens):
        seen = []
        with model.model.layers[0].post_attention_layernorm.register_forward_pre_hook(
            lambda _, rows: seen.extend(rows)
        ):
            model(torch.tensor(tokens), use_cache=False)
        return seen[0].flatten(0, 1)

    def terms(model, expert, residuals):
        layer, count = model.model.layers[0], len(residuals)
        chosen = torch.full((count, 1), expert)
        return layer.mlp.experts(layer.post_attention_layernorm(residuals), chosen, torch.ones(count, 1))

    layer = model.model.layers[0]
    chosen = layer.mlp.gate(layer.post_attention_layernorm(mlp_inputs(outcome.samples)))[-1]
    counts = chosen.flatten().bincount().tolist()
    assert counts[0] == 0
    assert samples == 1 or 0 < counts[1] < 16

    ours, plain = as_written(model, outcome.folder), rounded_plainly(model)
    fresh = mlp_inputs(random_prompts([64] * 8, TOKENS))
    for expert in range(5):
        residuals = fresh.clone()
        residuals[:, expert] = 4  # As in a row that does choose it.
        wanted = terms(model, expert, residuals)
        own_error, plain_error = ((terms(each, expert, residuals) - wanted).square().sum() for each in (ours, plain))
        assert own_error < plain_error, f"expert {expert}, with {counts[expert]} rows"


def test_an_expert_is_calibrated_on_its_own_rows(tmp_path, device):
    """Each token's embedding fills one half of the channels, which also decides between two experts."""
    fields = QWEN | {"num_experts": 2, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    model = routed_model("qwen3_moe", torch.float16, **fields)
    layer, embeddings = model.model.layers[0], model.model.embed_tokens.weight
    layer.self_attn.o_proj.weight.zero_()
    takes_first = embeddings[:, 0] > embeddings[:, 1]
    # The halves are dealt so that each group has both.
    embeddings[takes_first, 2::2] = embeddings[~takes_first, 3::2] = 0
    save_routed(model, tmp_path / "source", torch.float16)
    write_byte_level(tmp_path / "source")
    ours = as_written(model, quantized(tmp_path / "source", tmp_path / "out", device).folder).model.layers[0]

    def error(expert, rows):
        wanted, found = (
            each.post_attention_layernorm(embeddings[:TOKENS][rows[:TOKENS]]) @ each.mlp.experts.gate_up_proj[expert].T
            for each in (layer, ours)
        )
        return (found - wanted).square().mean()

    assert error(0, takes_first) < 0.85 * error(1, takes_first)
    assert error(1, ~takes_first) < 0.85 * error(0, ~takes_first)


def test_a_small_norm_weight_survives_being_stored_less_one(tmp_path, device):
    """Channel 9 is huge, so it is divided much. In bfloat16, 1 + w then has nothing between 1 / 256 and 0."""
    model = build("qwen3.5")
    layer = model.model.layers[0]
    model.model.embed_tokens.weight[:, 9] = 2**13
    layer.input_layernorm.weight[9] = 1 / 256 - 1
    source = write("qwen3.5", model, tmp_path / "source")
    ours, exact = (
        as_written(model, quantized(source, tmp_path / format, device, format=format).folder).model.layers[0]
        for format in ("awq", "unrounded")
    )
    assert exact.input_layernorm.weight[9].bfloat16() == -1
    wanted, found = ((1 + each.input_layernorm.weight) * each.linear_attn.in_proj_b.weight for each in (layer, ours))
    assert torch.allclose(found, wanted, rtol=2**-7, atol=0)


def test_the_mtp_head_survives_and_drafts(saved, tmp_path, device):
    _, model = saved("qwen3.5-moe")
    head = Mtp(model, **CASES["qwen3.5-moe"][1])
    source = write("qwen3.5-moe", model, tmp_path / "source", mtp=head)
    out = quantized(source, tmp_path / "out", device, format="gptq").folder
    before, after = ({key: each for key, each in stored(folder).items() if "mtp" in key} for folder in (source, out))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "mtp" in declared(out)["modules_to_not_convert"]
    assert any(re.match(rule[2:], "mtp.layers.0.self_attn.q_proj") for rule in declared(out)["dynamic"])

    head.target = as_written(model, out)
    [tokens] = random_prompts([30], TOKENS)
    with open_engine(out, device, round_drafter=False, fixed_drafts=True, lookup_overrules=False) as engine:
        assert engine.info.speculation == "MTP and look-up"
        [update] = run(engine, make_request(tokens, max_new_tokens=10, trace_drafts=True))
    assert compare(head, tokens + update.token_ids, update)[0].mean() < 0.01


def test_a_router_that_is_not_finite_is_named(saved, tmp_path):
    source = shutil.copytree(saved("next")[0], tmp_path / "source")
    tensors = {name: values.clone() for name, values in stored(source).items()}
    tensors["model.layers.1.mlp.gate.weight"][2, 3] = math.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.gate\.weight` holds NaN"):
        quantized(source, tmp_path / "out", calib_samples=0)


def with_images(folder):
    """The settings that calibrate on a chat about a picture."""
    blotches(1, (384, 320)).save(folder / "river.png")
    chat = [user(image_part("river.png"), "What?"), {"role": "assistant", "content": "Water."}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    return {"calib_dataset": folder / "chats.jsonl", "w_group_size": 32}


def test_deepstack_reaches_the_statistics(tmp_path, device):
    """Each level lifts a channel of its own, which the next layer's norm is then scaled to bring down."""
    recipe = Qwen3Recipe("qwen3_vl", heads=2, head_dim=64)
    model = qwen3_model(recipe)
    for level, merger in enumerate(model.model.visual.deepstack_merger_list):
        merger.linear_fc2.bias[40 + level] = 60
    source = write_qwen3(tmp_path, recipe, model)
    out = quantized(source, tmp_path / "out", device, format="unrounded", **with_images(tmp_path)).folder
    names = [f"model.language_model.layers.{layer}.input_layernorm.weight" for layer in range(3)]
    before, after = stored(source), stored(out)
    factors = torch.stack([before[name] / after[name] for name in names])
    assert factors[0].argmax() != 40
    assert factors[1].argmax() == 40
    assert set(factors[2].topk(2).indices.tolist()) == {40, 41}


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "intern_s2_preview"])
def test_a_vision_mixture_resumes_and_still_sees(tmp_path, monkeypatch, device, family):
    """Qwen3-VL's experts are stored transposed."""
    is_intern = family == "intern_s2_preview"
    recipe = Qwen3Recipe("qwen3_5_moe" if is_intern else family, heads=2, head_dim=64)
    model = qwen3_model(recipe)
    (source := tmp_path / "source").mkdir()
    write_qwen3(source, recipe, model)
    if is_intern:
        edit_json(source / "config.json", model_type=family, architectures=["InternS2PreviewForConditionalGeneration"])
    settings, out = with_images(tmp_path), tmp_path / "out"
    interrupted(monkeypatch, 1, source, out, device, **settings)
    quantized(source, out, device, **settings)
    assert contents(out) == contents(quantized(source, tmp_path / "whole", device, **settings).folder)
    assert {"visual", "model.visual"} < set(declared(out)["modules_to_not_convert"])

    images = [blotches(2, (128, 96))]
    pixels = transformers.Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt")
    with open_pipeline(out, device) as pipe:
        limit = kl_limit(pipe._runner.engine, device)
        assert_match(ShownImages(as_written(model, out), pixels), [run_with(pipe, images)], limit)


@pytest.mark.parametrize(
    ("family", "fields", "gigabytes"),
    [
        ("qwen3_5_text", {"hidden_size": 5120, "intermediate_size": 17408, "linear_num_value_heads": 48}, 4),
        ("qwen3_5_moe_text", {}, 2),
    ],
    ids=["27B", "35B-A3B"],
)
def test_the_plan_for_a_full_size_layer(tmp_path, family, fields, gigabytes):
    """The files are holes, as planning reads only their headers."""
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4, **fields)
    with torch.device("meta"):
        shapes = {
            name: each.shape for name, each in transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        }
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end := end + 2 * shape.numel()]}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    config.save_pretrained(tmp_path)
    job = _job._open(tmp_path, _job.Settings(model=tmp_path), Hardware("cpu"))
    with pytest.raises(OutOfMemoryError) as refusal:
        job.check_room(2**40)
    assert gigabytes - 0.5 < float(re.search(r"needs ([\d.]+) GB for one layer", str(refusal.value))[1]) < gigabytes

"""A folder that we cannot run gets a message with the cause and the figures; one that is merely untidy runs."""

import functools
import json
import math
import shutil
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from support.checkpoints import Recipe, write_checkpoint
from support.matching import generate, open_engine
from tailrace import GenerationConfig, TurbomindEngineConfig, _core, pipeline

SMALL = {"hidden_size": 128, "intermediate_size": 256, "heads": 2, "kv_heads": 1}
RECIPES = {
    **{family: Recipe(family, **SMALL) for family in ("llama", "qwen2", "internlm2", "glm4")},
    "biased": Recipe(biased=True, **SMALL),
    "tied": Recipe(tied=True, **SMALL),
    "awq": Recipe(group_size=64, **SMALL),
    "gptq": Recipe(group_size=64, packing="gptq", **SMALL),
    "gptq_v2": Recipe(group_size=64, packing="gptq_v2", **SMALL),
    "sharded": Recipe(shards=3, **SMALL),
}
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), RECIPES[name]))


@pytest.fixture
def copy_of(original, tmp_path):
    return lambda name: shutil.copytree(original(name), tmp_path / "model")


def edit_json(path, fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def assert_refused(folder, fragments, error=_core.CheckpointError, **options):
    with pytest.raises(error) as refusal, open_engine(folder, **options):
        pass
    for fragment in fragments:
        assert fragment in str(refusal.value)


def logits_of(folder):
    with open_engine(folder) as engine:
        return generate(engine, [[5, 6, 7]])[0].logits


def awq(**fields):
    return {"quantization_config": {"quant_method": "awq", **fields}}


@pytest.mark.parametrize(
    ("name", "fields", "fragments"),
    [
        ("llama", {"model_type": "mamba"}, ['`model_type` is "mamba"', "llama", "qwen2", "internlm2", "chatglm"]),
        ("llama", {"model_type": None, "architectures": ["Bert"]}, ['`architectures` is ["Bert"]', "LlamaForCausalLM"]),
        ("llama", {"hidden_size": None}, ["config.json", "`hidden_size` is null", "whole number"]),
        ("llama", {"num_attention_heads": 0}, ["`num_attention_heads` is 0", "from 1 to"]),
        ("llama", {"num_key_value_heads": 0}, ["config.json", "`num_key_value_heads` is 0", "from 1 to"]),
        ("glm4", {"multi_query_group_num": 0}, ["config.json", "`multi_query_group_num` is 0", "from 1 to"]),
        ("llama", {"hidden_size": math.inf}, ["config.json", "`hidden_size`", "Infinity", "whole number"]),
        ("llama", {"rope_theta": math.inf}, ["config.json", "`rope_theta`", "Infinity"]),
        ("llama", {"hidden_size": 256}, ["model.safetensors", "[515, 128]", "hidden_size] = [515, 256]", "same model"]),
        ("llama", {"num_attention_heads": 3}, ["`num_attention_heads` is 3", "divide `hidden_size`, which is 128"]),
        ("llama", {"num_key_value_heads": 3}, ["`num_key_value_heads` is 3", "`num_attention_heads`, which is 2"]),
        ("llama", {"num_key_value_heads": 2}, ["k_proj.weight", "[64, 128]", "num_key_value_heads", "[128, 128]"]),
        ("llama", {"vocab_size": 600}, ["model.safetensors", "[515, 128]", "[vocab_size, hidden_size] = [600, 128]"]),
        ("llama", {"head_dim": 32}, ["q_proj.weight", "num_attention_heads * head_dim"]),
        ("llama", {"head_dim": 3}, ["head_dim, is 3", "multiple of 8"]),
        ("llama", {"num_hidden_layers": 3}, ["`model.layers.2.input_layernorm.weight`", "not among the 21"]),
        ("llama", {"num_hidden_layers": 1}, ["`model.layers.1.input_layernorm.weight` and 8 more", "1-layer"]),
        ("llama", {"rms_norm_eps": math.nan}, ["`rms_norm_eps`", "NaN", "from 0 to 1"]),
        ("llama", {"rms_norm_eps": None}, ["`rms_norm_eps` is null"]),
        ("llama", {"rope_theta": None}, ["`rope_theta` is null"]),
        ("llama", {"hidden_act": "gelu"}, ['`hidden_act` is "gelu"', "silu"]),
        ("llama", {"attention_bias": True}, ["q_proj.bias"]),
        ("llama", {"mlp_bias": True}, ["gate_proj.bias"]),
        ("biased", {"mlp_bias": False}, ["down_proj.bias", "no place"]),
        ("tied", {"tie_word_embeddings": False}, ["`lm_head.weight`"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["`partial_rotary_factor` is 0.5", "should be 1"]),
        ("llama", {"rope_scaling": {"type": "su", "factor": 4}}, ['`rope_scaling.type` is "su"', "llama3 and yarn"]),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, ['`rope_parameters.rope_type` is "longrope"']),
        ("llama", {"rope_scaling": {"type": "linear"}}, ["`rope_scaling.factor` is missing"]),
        ("llama", {"rope_scaling": {"factor": 2}}, ["`rope_scaling.type` is missing"]),
        ("llama", {"rope_scaling": {"type": "linear", "rope_type": "dynamic"}}, ['"linear"', '"dynamic"']),
        ("llama", {"rope_parameters": {"rope_theta": 100}}, ["is 100", "`rope_theta` is 50000"]),
        ("llama", {"sliding_window": 1024}, ["`sliding_window` is 1024", "4096"]),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, ["`layer_types`", "linear_attention"]),
        ("internlm2", {"bias": True}, ["wqkv.bias"]),
        ("glm4", {"multi_query_group_num": 2}, ["query_key_value.weight", "2 * multi_query_group_num", "[384, 128]"]),
        ("glm4", {"add_qkv_bias": False}, ["query_key_value.bias", "no place"]),
        ("glm4", {"rmsnorm": False}, ["`rmsnorm` is false"]),
        ("glm4", {"post_layer_norm": False}, ["`post_layer_norm` is false"]),
        ("glm4", {"multi_query_attention": False}, ["`multi_query_attention` is false"]),
        ("glm4", {"apply_residual_connection_post_layernorm": True}, ["post_layernorm` is true"]),
        ("glm4", {"padded_vocab_size": 65024}, ["ChatGLM3"]),
        ("llama", awq(), ["no tensor is quantised"]),
        ("awq", awq(quant_method="gptq"), ['`quantization_config.quant_method` is "gptq"', 'laid out as "awq"']),
        ("awq", awq(quant_method="hqq"), ['`quantization_config.quant_method` is "hqq"', "4-bit AWQ"]),
        ("gptq", awq(quant_method="gptq", bits=8), ["bits` is 8", "4-bit"]),
        ("gptq", awq(quant_method="gptq", checkpoint_format="marlin"), ['checkpoint_format` is "marlin"', "GPTQ"]),
        ("awq", awq(version="GEMV"), ['"GEMV"', "GEMM"]),
        ("awq", awq(format="marlin"), ['"marlin"', "GEMM"]),
        ("awq", awq(bits=8), ["bits` is 8", "4-bit"]),
        ("awq", awq(group_size=128), ["group_size` is 128", "groups of 64"]),
        ("awq", {"intermediate_size": 512}, ["gate_proj.qweight", "[128, 32]", "intermediate_size", "512"]),
    ],
)
def test_a_bad_config_is_explained(name, fields, fragments, copy_of):
    folder = copy_of(name)
    edit_json(folder / "config.json", fields)
    assert_refused(folder, fragments)


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "changes", "fragments"),
    [
        ("llama", {"model.layers.0.self_attn.q_norm.weight": torch.ones(64)}, ["q_norm.weight` has no place"]),
        ("llama", {f"{DOWN}.weight": torch.zeros(128, 256, dtype=torch.float8_e4m3fn)}, [DOWN, "F8_E4M3", "BF16"]),
        ("llama", {"model.norm.weight": torch.ones(1, 128)}, ["[1, 128]", "[hidden_size] = [128]"]),
        ("awq", {f"{DOWN}.g_idx": words(256)}, ["g_idx` has no place"]),
        ("gptq", {f"{DOWN}.g_idx": torch.arange(256).int() % 5}, [f"{DOWN}.g_idx", "names group 4"]),
        ("gptq", {f"{DOWN}.g_idx": words(8)}, [f"{DOWN}.g_idx", "[256]"]),
        ("gptq", {f"{DOWN}.bias": torch.ones(128)}, [f"{DOWN}.bias` is not zero"]),
        ("awq", {f"{DOWN}.qweight": words(128, 32)}, ["GEMV layout"]),
        ("awq", {f"{DOWN}.scales": torch.ones(16, 128)}, [f"{DOWN}.scales", "[16, 128]", "multiple of 32"]),
        ("awq", {f"{DOWN}.qzeros": words(2, 16)}, [f"{DOWN}.qzeros", "[2, 16]", "[4, 16]"]),
        ("awq", {f"{DOWN}.qzeros": None}, [f"{DOWN}.qzeros"]),
        ("awq", {f"{DOWN}.weight": torch.ones(128, 256)}, [f"{DOWN}.weight` has no place"]),
        (
            "awq",
            {"model.layers.0.mlp.up_proj.qweight": None, "model.layers.0.mlp.up_proj.weight": torch.ones(256, 128)},
            ["up_proj.weight` is unquantised", "gate_proj.qweight` is quantised in groups of 64"],
        ),
    ],
)
def test_a_bad_tensor_is_explained(name, changes, fragments, copy_of):
    folder = copy_of(name)
    edit_tensors(folder, changes)
    assert_refused(folder, fragments)


def remove(*names):
    def damage(folder):
        for name in names:
            (folder / name).unlink()

    return damage


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def leave_only_gguf(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "model-q4.gguf").write_bytes(b"GGUF")


def break_a_link(folder):
    (folder / SHARD).unlink()
    (folder / SHARD).symlink_to("../../blobs/4f2a")


@pytest.mark.parametrize(
    ("damage", "fragments"),
    [
        (shutil.rmtree, ["model folder", "No such file"]),
        (remove("config.json"), ["has no config.json"]),
        (rewrite("config.json", lambda text: text[:-2] + b",\n}"), ["config.json is not valid JSON", "line "]),
        (rewrite("config.json", lambda text: text.replace(b"silu", b"s\xefl")), ["not valid JSON", "UTF-8"]),
        (rewrite("config.json", lambda _: b"<!DOCTYPE html><html>"), ["web page"]),
        (remove(SHARD), ["lacks 1 of the 3 files", SHARD]),
        (remove(SHARD, INDEX), ["not one whole set", "model-00003-of-00003"]),
        (rewrite(INDEX, lambda text: text.replace(SHARD.encode(), b"../other.safetensors")), ["same folder"]),
        (rewrite(SHARD, lambda data: data[:-1000]), [SHARD, "cut off"]),
        (rewrite(SHARD, lambda _: b"version https://git-lfs.github.com/spec/v1\n"), [SHARD, "git lfs pull"]),
        (rewrite(SHARD, lambda _: b""), [SHARD, "Download it again"]),
        (rewrite("config.json", lambda _: b"version https://git-lfs.github.com/spec/v1\n"), ["config.json", "git lfs"]),
        (break_a_link, [SHARD, "blobs/4f2a", "does not exist"]),
        (leave_only_gguf, ["model-q4.gguf", "GGUF", "safetensors"]),
    ],
)
def test_a_damaged_folder_is_explained(damage, fragments, copy_of):
    folder = copy_of("sharded")
    damage(folder)
    assert_refused(folder, fragments)


@pytest.mark.parametrize(
    ("name", "options", "fragments"),
    [
        ("llama", {"model_format": "awq"}, ["model_format is 'awq'", "are 'hf'"]),
        ("awq", {"model_format": "hf"}, ["model_format is 'hf'", "are 'awq'"]),
        ("awq", {"model_format": "gptq"}, ["model_format is 'gptq'", "are 'awq'"]),
        ("awq", {"model_format": "gguf"}, ["'gguf'", "4-bit AWQ"]),
        ("llama", {"rope_scaling_factor": 0.5}, ["rope_scaling_factor is 0.5"]),
        ("llama", {"rope_scaling_factor": math.nan}, ["rope_scaling_factor is nan"]),
        ("llama", {"config_overrides": "[1]"}, ["hf_overrides should be a JSON object"]),
        ("llama", {"config_overrides": '{"rope_tehta": 1}'}, ["`rope_tehta`", "spelling"]),
    ],
)
def test_a_bad_option_is_explained(name, options, fragments, original):
    assert_refused(original(name), fragments, _core.InvalidArgumentError, **options)


def link_into_blobs(folder):
    blobs = folder.parent / "blobs"
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")


def misalign_the_tensors(data):
    (length,) = struct.unpack_from("<Q", data)
    return struct.pack("<Q", length + 1) + data[8 : 8 + length] + b" " + data[8 + length :]


@pytest.mark.parametrize(
    "untidy",
    [
        link_into_blobs,
        remove(INDEX),
        rewrite(INDEX, lambda text: text.replace(b"of-00003", b"of-00008")),
        rewrite(INDEX, lambda text: text.replace(b"00001-of", b"00002-of", 1)),
        rewrite(INDEX, lambda text: b"\xef\xbb\xbf" + text),
        rewrite(SHARD, misalign_the_tensors),
        rewrite("config.json", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
        lambda folder: edit_json(folder / "config.json", {"hidden_size": 128.0, "head_dim": None, "cap": math.inf}),
        lambda folder: edit_json(folder / "config.json", {"model_type": None, "torch_dtype": "bfloat16"}),
        lambda folder: (folder / "consolidated.safetensors").write_bytes(b"another copy of the weights"),
    ],
)
def test_an_untidy_folder_gives_the_same_logits(untidy, copy_of, original):
    folder = copy_of("sharded")
    untidy(folder)
    np.testing.assert_array_equal(logits_of(folder), logits_of(original("llama")))


@pytest.mark.parametrize(
    "name", ["two words", "模型 é", "a[1]*?{0}%s", "quote'\"\\", "line\nbreak", "byte\udcff", "-x"]
)
def test_odd_characters_in_the_path_change_nothing(name, original, tmp_path):
    def answer(folder):
        with pipeline(folder, TurbomindEngineConfig(device="cpu", session_len=64)) as pipe:
            return pipe("Hello", GenerationConfig(max_new_tokens=3, ignore_eos=True)).token_ids

    folder = shutil.copytree(original("sharded"), tmp_path / name)
    assert answer(folder) == answer(original("sharded")) != []
    (folder / SHARD).unlink()
    with pytest.raises(_core.CheckpointError, match=SHARD):
        answer(folder)


def test_tied_embeddings_may_be_stored_as_the_head(copy_of, original):
    folder = copy_of("tied")
    table = load_file(original("tied") / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": table})
    np.testing.assert_array_equal(logits_of(folder), logits_of(original("tied")))


def test_a_stored_head_is_used_though_the_config_ties_it(copy_of, original):
    folder = copy_of("llama")
    edit_json(folder / "config.json", {"tie_word_embeddings": True})
    np.testing.assert_array_equal(logits_of(folder), logits_of(original("llama")))


def test_gptq_is_read_as_its_older_tools_wrote_it(copy_of, original):
    folder = copy_of("gptq_v2")
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / "quantize_config.json").write_text(json.dumps(declared | {"quant_method": None}))
    edit_json(folder / "config.json", {"quantization_config": None})
    stored = load_file(folder / "model.safetensors")
    parts = {part: stored[f"{DOWN}.{part}"].clone() for part in ("qweight", "qzeros", "scales")}
    parts |= {"g_idx": torch.arange(256).int() // 64, "bias": torch.zeros(128)}
    edit_tensors(folder, {f"{DOWN}.{part}": None for part in parts} | {f"{DOWN}.linear.{k}": parts[k] for k in parts})
    assert np.array_equal(logits_of(folder), logits_of(original("gptq_v2")))


def test_awq_is_recognised_linear_by_linear_without_its_config(copy_of, original):
    folder = copy_of("awq")
    edit_json(folder / "config.json", {"quantization_config": None})
    # A layer that adds nothing is the same in either format.
    edit_tensors(folder, {f"{DOWN}.scales": torch.zeros(4, 128, dtype=torch.float16)})
    expected = logits_of(folder)
    dense = {f"{DOWN}.{part}": None for part in ("qweight", "qzeros", "scales")}
    edit_tensors(folder, dense | {f"{DOWN}.weight": torch.zeros(128, 256, dtype=torch.float16)})
    np.testing.assert_array_equal(logits_of(folder), expected)
    assert not np.array_equal(expected, logits_of(original("awq")))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 300) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(name=st.sampled_from(["qwen2", "internlm2", "glm4", "awq"]), value=JSON_VALUES, data=st.data())
def test_any_value_in_any_field_loads_or_is_refused(name, value, data, original):
    folder = original(name)
    field = data.draw(st.sampled_from(sorted(json.loads((folder / "config.json").read_text()))))
    try:
        with open_engine(folder, config_overrides=json.dumps({field: value}), session_len=0, num_threads=1) as engine:
            assert (engine.info.vocab_size, engine.info.hidden_size) == (515, 128)
    except _core.CheckpointError as refusal:
        assert str(folder) in str(refusal)

"""`inspect` plans full-size models from their configs, with the tensors that transformers would save as empty files."""

import json

import pytest
import torch

from start import shard_header
from tailrace import _core

RUN = [
    "DeepSeek-V3",
    "MiniMax-M2.7",
    "Qwen3-VL-4B-Instruct",
    "Qwen3.5-0.8B",
    "Qwen3.5-27B",
    "Qwen3.5-35B-A3B",
    "SmolLM3-3B",
    "gemma-4-26B-A4B",
    "gemma-4-31B-it-NVFP4",
    "gemma-4-E2B-it",
    "gpt-oss-120b",
    "gpt-oss-20b",
]


def write_hollow(config, folder):
    """The 16-bit model, in a file that takes no room. Returns the bytes of its text's weights."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = {key: config[key] for key in config if key not in ("quantization_config", "auto_map")}
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.from_pretrained(folder))
    tensors = {name: values for name, values in model.state_dict().items() if name not in model.all_tied_weights_keys}
    shapes = {name: list(values.shape) for name, values in revert_weight_conversion(model, tensors).items()}
    header, size = shard_header(shapes)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    is_text = lambda name: not any(part in name for part in ("vis", "audio"))  # noqa: E731
    return sum(2 * values.numel() for name, values in tensors.items() if is_text(name))


def plan(folder, gigabytes, **settings):
    options = _core.EngineOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    found = _core.inspect(str(folder), options, gigabytes * 10**9)
    assert not found.problems
    assert not found.misfit
    return found


@pytest.mark.parametrize("name", RUN)
def test_a_published_config_is_planned(name, shared_checkpoints, tmp_path):
    size = write_hollow(json.loads((shared_checkpoints / name / "config.json").read_text()), tmp_path)
    plan(tmp_path, 400, tp=4)
    (rank,) = plan(tmp_path, 1600, language_model_only=True).ranks
    assert rank.weight_bytes == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(
    ("name", "lacks"),
    [("DeepSeek-V4-Flash", "compressed caches"), ("GLM-5.2", "indexer"), ("Nemotron-3-Nano-30B-A3B", "Mamba-2")],
)
def test_for_the_rest_it_names_what_is_missing(name, lacks, shared_checkpoints):
    assert lacks in "".join(_core.inspect(str(shared_checkpoints / name), _core.EngineOptions(), 10**11).problems)


def test_gemma_4_31bs_cache_grows_by_80_kib_a_token(tmp_path):
    config = {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "max_position_embeddings": 262144}
    config |= {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "sliding_window": 1024}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    write_hollow(config | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}, tmp_path)
    less, more = (plan(tmp_path, gigabytes, max_batch_size=1) for gigabytes in (80, 90))
    assert more.session_len < 262144
    growth = (more.ranks[0].cache_bytes - less.ranks[0].cache_bytes) / (more.session_len - less.session_len)
    assert growth == pytest.approx(80 * 1024, rel=0.01)

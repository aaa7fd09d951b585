"""`tailrace inspect` tells what a load would find."""

import json
import re
import shutil

import pytest

import start
from support.checkpoints import Recipe, write_checkpoint
from support.gpus import needs_gpu
from support.matching import open_engine
from support.text_folders import edit_json
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import _core, cli


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("glm4"), Recipe("glm4", group_size=64, shards=4, layers=4))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def inspect(capsys):
    def run(*words):
        status = cli._main("tailrace", ["inspect", *map(str, words)])
        return status, capsys.readouterr().out

    return run


def problems_in(text):
    return [line for line in text.splitlines() if line.startswith("- ")]


def test_the_plan_is_that_of_a_load(inspect, original):
    limits = ["--session-len", 256, "--max-batch-size", 4, "--cache-max-entry-count", 16]
    status, text = inspect(original, "--device", "cpu", "--devices", "0,0,0", *limits)
    assert status == 0
    for line in ("family: glm4", "format: 4-bit AWQ, float16", "template: glm4", "fits: yes", "problems: none"):
        assert line in text.splitlines()
    with open_engine(original, devices=[0, 0, 0]) as engine:
        assert f"KV tokens: {engine.info.cache_tokens}\n" in text
        assert re.findall(r"weights (\S+) MB", text) == [f"{size / 1e6:.1f}" for size in engine.info.rank_weight_bytes]


def test_every_damaged_file_is_named(inspect, folder):
    first, second, third, _ = sorted(folder.glob("*.safetensors"))
    first.write_text("version https://git-lfs.github.com/spec/v1\n")
    second.write_bytes(second.read_bytes()[:-9])
    third.unlink()
    (folder / "tokenizer.model").write_bytes(b"")
    edit_json(folder / "config.json", num_attention_heads=0)
    status, text = inspect(folder, "--device", "cpu")
    causes = [third.name, "Git LFS", "cut off", "`num_attention_heads` is 0", "tokenizer.model"]
    assert status == 1
    assert "family: glm4" in text
    for problem, cause in zip(problems_in(text), causes, strict=True):
        assert cause in problem


def test_a_lost_shard_is_one_problem_and_hides_no_other(inspect, folder):
    sorted(folder.glob("*.safetensors"))[1].unlink()
    assert len(problems_in(inspect(folder, "--device", "cpu")[1])) == 1
    edit_json(folder / "config.json", ffn_hidden_size=512)
    assert "ffn_hidden_size" in inspect(folder, "--device", "cpu")[1]


def test_each_kind_of_misshapen_tensor_is_named_once(inspect, folder):
    edit_json(folder / "config.json", ffn_hidden_size=512, padded_vocab_size=600)
    problems = problems_in(inspect(folder, "--device", "cpu")[1])
    for name in ("word_embeddings", "output_layer", "dense_h_to_4h", "dense_4h_to_h"):
        (problem,) = (problem for problem in problems if name in problem)
        assert problem.endswith("The same goes for 3 more layers.") == name.startswith("dense")
    assert len(problems) == 4


def test_a_model_of_51_gb_is_planned_for_gpus_from_its_headers(inspect, original, tmp_path):
    config, shapes = start.internvl2(tiny=False)
    (tmp_path / "config.json").write_text(json.dumps(config))
    for path in original.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    header, size = start.shard_header(shapes)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)  # A hole, which takes no room.

    status, text = inspect(tmp_path, "--gpu-memory", "24GB", "--tp", 2)
    assert status == 1
    assert "fits: no. The model does not fit: a GPU of 24.00 GB" in text
    status, text = inspect(tmp_path, "--card-memory", "23034MiB", "--tp", 4, "--session-len", 8192)
    assert (status, "fits: yes" in text, "estimates" in text) == (0, True, True)
    weights = [float(gigabytes) for gigabytes in re.findall(r"weights (\S+) GB", text)]
    assert len(weights) == 4
    assert sum(weights) == pytest.approx(size / 1e9, rel=0.005)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (Recipe(intermediate_size=100), "down_proj.weight` has 100 inputs"),
        (Recipe(hidden_size=132, head_dim=64), "embed_tokens.weight` has 132 inputs"),
        (VisionRecipe("vl", rank=4), "Plora_B.weight` has 4 inputs"),
        (Recipe(head_dim=32), "heads have 32 dimensions"),
    ],
)
def test_a_width_that_no_gpu_takes_is_refused_before_loading(recipe, cause, tmp_path):
    (write_checkpoint if isinstance(recipe, Recipe) else write_vision_checkpoint)(tmp_path, recipe)
    options = _core.EngineOptions()
    options.device, options.session_len, options.max_batch_size = "cpu", 256, 1
    assert cause in _core.inspect(str(tmp_path), options, 24 * 10**9).misfit
    assert _core.inspect(str(tmp_path), options, 0).misfit == ""


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("devices", [[0], [0, 0, 0]])
def test_a_planned_gpu_sizes_weights_and_pages_as_a_real_one(devices, tmp_path):
    write_vision_checkpoint(tmp_path, VisionRecipe("4khd", Recipe("internlm2", group_size=128)))
    options = _core.EngineOptions()
    options.devices, options.session_len, options.cache_max_entry_count = devices, 256, 16
    planned = _core.inspect(str(tmp_path), options, 24 * 10**9).ranks
    with open_engine(tmp_path, "cuda", devices=devices) as engine:
        assert [rank.weight_bytes for rank in planned] == pytest.approx(engine.info.rank_weight_bytes, rel=0.002)
        assert sum(rank.cache_bytes for rank in planned) == engine.info.cache_bytes

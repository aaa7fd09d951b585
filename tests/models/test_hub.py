import contextlib
import json
import logging
import os
import subprocess
import sys
import types

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects

from support.mock_hub import mock_hub
from tailrace import CheckpointError
from tailrace._loading import progress
from tailrace._loading.hub import adapter_folders, model_folder
from tailrace.lite._other_files import wanted_files

NAME = "owner/name"
SMALL = ["config.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja", "preprocessor_config.json"]
SMALL += ["additional_chat_templates/tool_use.jinja"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
BINS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
INDEX, BIN_INDEX = "model.safetensors.index.json", "pytorch_model.bin.index.json"
UNUSED = ["modeling_x.py", "consolidated.safetensors", "onnx/model.safetensors", "training_args.bin", "README.md"]
HUBS = {"the hub": {}, "no listing": {"lists": False}, "a bare mirror": {"lists": False, "codes": False}}


def write(folder, names):
    for name in names:
        shards = {INDEX: SHARDS, BIN_INDEX: BINS}.get(name, ())
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name, "weight_map": {shard: shard for shard in shards}}))
    return folder


def listed(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Starts a hub that has files of these names, and points this process at it."""
    with contextlib.ExitStack() as stack:

        def start(names, **kind):
            hub = stack.enter_context(mock_hub(NAME, write(tmp_path / "published", names), None, **kind))
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
            changes = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
            changes |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN_PATH": str(tmp_path / "token")}
            for name, value in changes.items():
                monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            monkeypatch.delenv("HF_TOKEN", raising=False)
            assert huggingface_hub.hf_hub_url(NAME, "a").startswith(huggingface_hub.HfApi().endpoint + "/")
            assert huggingface_hub.HfApi().endpoint == hub.url
            return hub

        yield start


@pytest.mark.parametrize("kind", HUBS)
def test_an_embedders_modules_are_fetched(publish, tmp_path, kind):
    wanted = ["config.json", "model.safetensors", "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
    wanted += ["config_sentence_transformers.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    publish([*wanted, "2_Dense/pytorch_model.bin", *UNUSED], **HUBS[kind])
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{step}", "path": path} for step, path in steps.items()]
    (tmp_path / "published" / "modules.json").write_text(json.dumps(modules))
    assert listed(model_folder(NAME, weights=True)) == sorted(wanted)


@pytest.mark.parametrize("kind", HUBS)
def test_only_what_is_read_is_fetched_and_then_serves_offline(publish, monkeypatch, kind):
    hub = publish([*SMALL, INDEX, *SHARDS, BIN_INDEX, *BINS, *UNUSED], **HUBS[kind])
    assert listed(model_folder(NAME, weights=False)) == sorted(SMALL)
    folder = model_folder(NAME, weights=True)
    assert model_folder(NAME, weights=True) == model_folder(NAME, weights=True, revision=hub.commit) == folder
    assert listed(folder) == sorted(hub.sent) == sorted([*SMALL, INDEX, *SHARDS])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.seen.clear()
    assert model_folder(NAME, weights=True) == folder
    assert not hub.seen


@pytest.mark.parametrize(
    ("kind", "published", "fetched"),
    [
        ("a bare mirror", ["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        ("a bare mirror", ["model.safetensors", INDEX], ["model.safetensors", INDEX]),
        ("a bare mirror", ["pytorch_model.bin"], ["pytorch_model.bin"]),
        ("a bare mirror", [INDEX, BIN_INDEX, *BINS], [INDEX, BIN_INDEX, *BINS]),
        ("the hub", SHARDS, SHARDS),
        ("the hub", ["gptq_model-4bit-128g.safetensors", "onnx/a.safetensors"], ["gptq_model-4bit-128g.safetensors"]),
    ],
)
def test_each_layout_of_weights(publish, kind, published, fetched):
    publish(["config.json", *published], **HUBS[kind])
    assert listed(model_folder(NAME, weights=True)) == sorted(["config.json", *fetched])


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_by_name(publish, tmp_path, weights):
    publish(["adapter_config.json", weights, "adapter_model.bin", "optimizer.pt"], **HUBS["a bare mirror"])
    [folder] = adapter_folders({"a": NAME}, tmp_path / "elsewhere").values()
    assert listed(folder) == ["adapter_config.json", weights]
    assert folder.is_relative_to(tmp_path / "elsewhere")


def test_a_repository_with_only_a_tokenizer(publish):
    publish(["tokenizer.json"], lists=False)
    assert listed(model_folder(NAME, weights=False)) == ["tokenizer.json"]
    with pytest.raises(CheckpointError, match=r"on the hub has no config\.json"):
        model_folder(NAME, weights=True)


def test_the_quantiser_finds_the_licence_and_the_code_without_a_listing(publish, tmp_path):
    publish(["model.safetensors", "LICENSE", "tower.py", "train.py"], **HUBS["a bare mirror"])
    (tmp_path / "published" / "config.json").write_text('{"auto_map": {"AutoModel": "modeling_x.Model"}}')
    (tmp_path / "published" / "modeling_x.py").write_text("from .tower import Tower")
    folder = model_folder(NAME, weights=True, other_files=wanted_files)
    assert listed(folder) == ["LICENSE", "config.json", "model.safetensors", "modeling_x.py", "tower.py"]


def test_a_new_commit_is_fetched_whole(publish, tmp_path):
    hub = publish(["config.json", "model.safetensors"], lists=False)
    model_folder(NAME, weights=True)
    write(tmp_path / "published", ["chat_template.jinja"])
    hub.commit = "d" * 40
    folder = model_folder(NAME, weights=True)
    assert (folder.name, listed(folder)) == (hub.commit, ["chat_template.jinja", "config.json", "model.safetensors"])


def test_gated_and_missing_models(publish, monkeypatch):
    hub = publish(["config.json", INDEX, SHARDS[0]], lists=False)
    with pytest.raises(CheckpointError, match=r"no folder owner/other, and the hub answers 401.*HF_TOKEN"):
        model_folder("owner/other", weights=True)
    with pytest.raises(CheckpointError, match="has no revision 'v2'"):
        model_folder(NAME, weights=True, revision="v2")
    hub.token = "made-up"
    with pytest.raises(CheckpointError, match=r"is gated\. Accept its terms"):
        model_folder(NAME, weights=True)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with pytest.raises(CheckpointError, match=f"on the hub lacks 1 of the 2 files .* such as {SHARDS[1]}"):
        model_folder(NAME, weights=True)


@pytest.mark.parametrize(("file", "fault"), [(SHARDS[1], "cut"), ("chat_template.jinja", 403)])
def test_half_a_download_is_never_used_and_goes_on(publish, monkeypatch, file, fault):
    hub = publish([*SMALL, INDEX, *SHARDS], **HUBS["a bare mirror"])
    hub.faults[file] = fault
    with pytest.raises(CheckpointError, match=f"is unfinished: {file} could not be fetched"):
        model_folder(NAME, weights=True)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(CheckpointError, match=r"is unfinished: .* lacks .* the hub cannot be asked"):
            model_folder(NAME, weights=True)
        with pytest.raises(CheckpointError, match="no folder owner/other, the cache lacks it"):
            model_folder("owner/other", weights=True)
    hub.faults.clear()
    folder = model_folder(NAME, weights=True)
    assert listed(folder) == sorted([*SMALL, INDEX, *SHARDS])
    assert json.loads((folder / file).read_text())["name"] == file
    assert hub.sent.count(SHARDS[0]) == 1


def test_the_first_command_answers_from_a_hub_that_lists_nothing_and_after_it_has_gone(smollm2, tmp_path):
    # The console samples, and so small a model does not name Paris every time.
    greedy = (
        "import functools; from tailrace.cli import chat, run; "
        "chat.GenerationConfig = functools.partial(chat.GenerationConfig, top_k=1); run()"
    )

    def answer():
        command = [sys.executable, "-c", greedy, "chat", "HuggingFaceTB/SmolLM2-135M-Instruct"]
        environment = hub.environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        question = "What is the capital of France?"
        result = subprocess.run(command, input=question, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with mock_hub("HuggingFaceTB/SmolLM2-135M-Instruct", smollm2, tmp_path, **HUBS["a bare mirror"]) as hub:
        assert "Paris" in answer()
    assert "model.safetensors" in hub.sent
    assert "Paris" in answer()


def test_another_hub_s_client(monkeypatch, tmp_path):
    def snapshot_download(name, allow_patterns, ignore_patterns, **choices):
        assert (name, choices) == (NAME, {"cache_dir": str(tmp_path), "revision": "v2"})
        published = [*SMALL, INDEX, *SHARDS, "pytorch_model.bin", *UNUSED]
        files = filter_repo_objects(published, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        return str(write(tmp_path, files))

    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", "True")
    monkeypatch.setitem(sys.modules, "modelscope", types.SimpleNamespace(snapshot_download=snapshot_download))
    assert listed(model_folder(NAME, weights=False, download_dir=tmp_path, revision="v2")) == sorted(SMALL)
    folder = model_folder(NAME, weights=True, download_dir=tmp_path, revision="v2")
    assert listed(folder) == sorted([*SMALL, INDEX, *SHARDS])


def test_a_missing_hub_client(monkeypatch):
    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", "true")
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(CheckpointError, match="pip install modelscope, or unset LMDEPLOY_USE_MODELSCOPE"):
        model_folder("owner/name", weights=True)


@pytest.mark.parametrize(
    "path", ["/absent/model", "./absent", "~nobody-at-all/model", "a/b/c", "a\0b", "/" + "a" * 5000]
)
def test_a_path_is_not_taken_for_a_hub_id(path):
    with pytest.raises(CheckpointError, match=r"there is no folder .* not a Hub id"):
        model_folder(path, weights=True)


def test_a_file_in_place_of_the_folder():
    with pytest.raises(CheckpointError, match="is not a folder"):
        model_folder(__file__, weights=True)


@pytest.mark.parametrize(
    ("terminal", "shown"), [(True, "loading weights: 100%"), (False, "1.00 of 4.00 GB, 17 MB/s, 3 min left")]
)
def test_only_a_slow_load_shows_progress(monkeypatch, capsys, caplog, terminal, shown):
    caplog.set_level(logging.WARNING, "tailrace")
    clock = types.SimpleNamespace(monotonic=lambda: 0, process_time=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    load = progress.LoadMonitor()
    load.update(1, 4 * 10**9)
    assert capsys.readouterr().err + caplog.text == ""
    clock.monotonic = lambda: 60
    load.update(10**9, 4 * 10**9)
    load.update(4 * 10**9, 4 * 10**9)
    load.close()
    assert shown in capsys.readouterr().err + caplog.text


@pytest.mark.parametrize(("rate", "busy_share", "blamed"), [(21e6, 0.02, 1), (21e6, 1.0, 0), (1e9, 0.02, 0)])
def test_the_storage_is_blamed_once_when_a_slow_load_waits(monkeypatch, capsys, caplog, rate, busy_share, blamed):
    caplog.set_level(logging.WARNING, "tailrace")
    clock = types.SimpleNamespace()
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_busy_seconds", lambda: busy_share * clock.monotonic())
    load = progress.LoadMonitor()
    for second in range(20):
        clock.monotonic = lambda second=second: second
        load.update(int(second * rate), 51 * 10**9)
    assert (capsys.readouterr().err + caplog.text).count("the storage is what is slow: it gives 21 MB/s") == blamed

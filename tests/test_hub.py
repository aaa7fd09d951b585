import logging
import sys
import types

import huggingface_hub.constants
import pytest
from huggingface_hub.utils import filter_repo_objects

from tailrace import CheckpointError, _progress
from tailrace._hub import model_folder

PUBLISHED = ["config.json", "tokenizer.model", "model-1.safetensors", "model.safetensors.index.json"]
UNUSED = ["modeling_x.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.safetensors", "README.md"]


@pytest.mark.parametrize(
    ("switch", "client"), [("UNRELATED", "huggingface_hub"), ("LMDEPLOY_USE_MODELSCOPE", "modelscope")]
)
def test_only_what_is_read_is_fetched(monkeypatch, tmp_path, switch, client):
    calls = []
    (tmp_path / PUBLISHED[2]).touch()

    def snapshot_download(name, allow_patterns, ignore_patterns, **choices):
        files = filter_repo_objects(PUBLISHED + UNUSED, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        calls.append((name, list(files), choices))
        return str(tmp_path)

    monkeypatch.setenv(switch, "True")
    monkeypatch.setitem(sys.modules, client, types.SimpleNamespace(snapshot_download=snapshot_download))
    assert model_folder("owner/name", weights=True, download_dir=tmp_path, revision="v2") == tmp_path
    model_folder("owner/name", weights=False)
    choices = {"cache_dir": str(tmp_path), "revision": "v2"}
    assert calls == [("owner/name", PUBLISHED, choices), ("owner/name", PUBLISHED[:2], {})]


def test_the_cache_serves_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="no folder owner/name, and huggingface_hub could not fetch it"):
        model_folder("owner/name", weights=True, download_dir=tmp_path)
    snapshot = tmp_path / "models--owner--name" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    assert model_folder("owner/name", weights=True, download_dir=tmp_path) == snapshot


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
    ("terminal", "shown"), [(True, "Loading weights: 100%"), (False, "1.00 of 4.00 GB, 17 MB/s, 3 min left")]
)
def test_only_a_slow_load_shows_progress(monkeypatch, capsys, caplog, terminal, shown):
    caplog.set_level(logging.WARNING, "tailrace")
    clock = types.SimpleNamespace(monotonic=lambda: 0, process_time=lambda: 0)
    monkeypatch.setattr(_progress, "time", clock)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    progress = _progress.LoadProgress()
    progress.update(1, 4 * 10**9)
    assert capsys.readouterr().err + caplog.text == ""
    clock.monotonic = lambda: 60
    progress.update(10**9, 4 * 10**9)
    progress.update(4 * 10**9, 4 * 10**9)
    progress.close()
    assert shown in capsys.readouterr().err + caplog.text


@pytest.mark.parametrize(("rate", "busy_share", "blamed"), [(21e6, 0.02, 1), (21e6, 1.0, 0), (1e9, 0.02, 0)])
def test_the_storage_is_blamed_once_when_a_slow_load_waits(monkeypatch, capsys, caplog, rate, busy_share, blamed):
    caplog.set_level(logging.WARNING, "tailrace")
    clock = types.SimpleNamespace()
    monkeypatch.setattr(_progress, "time", clock)
    monkeypatch.setattr(_progress, "_busy_seconds", lambda: busy_share * clock.monotonic())
    progress = _progress.LoadProgress()
    for second in range(20):
        clock.monotonic = lambda second=second: second
        progress.update(int(second * rate), 51 * 10**9)
    assert (capsys.readouterr().err + caplog.text).count("the storage is what is slow: it gives 21 MB/s") == blamed

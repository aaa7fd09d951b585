"""The quantiser's commands: what they refuse, their calibration files, and being interrupted."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import types

import pytest
import torch

from support.checkpoints import Recipe, checkpoint_tensors, write_checkpoint, write_tensors
from support.images import blotches, image_part, user
from support.quantizing import contents, interrupted, quantized
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import CheckpointError, InvalidArgumentError, OutOfMemoryError, TailraceError, Tokenizer, cli, pipeline
from tailrace._loading.progress import Progress
from tailrace.lite import _comparison, _job, _running, auto_awq, auto_gptq
from tailrace.lite._documents import read_documents
from tailrace.lite._work_folder import WorkFolder

RECIPE = Recipe(hidden_size=128, intermediate_size=128, heads=2, kv_heads=1, layers=3)
CHAT = [{"role": "user", "content": "Où est la rivière?"}, {"role": "assistant", "content": "Là-bas.\u2028Oui."}]
LINES = [json.dumps(line, ensure_ascii=False) for line in ({"text": "One."}, {"messages": CHAT}, "Two.", CHAT)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), RECIPE)


@pytest.fixture(scope="module")
def earlier(source, tmp_path_factory):
    return quantized(source, tmp_path_factory.mktemp("earlier"), format="gptq").folder


def command(*words):
    return cli._main("lmdeploy", [*map(str, words), "--device", "cpu"])


def test_lmdeploy_s_command_line_and_compare(source, tmp_path, capsys, caplog):
    flags = "--calib-samples 8 --calib_seqlen 32 --w-bits 4 --w-group-size 128 --batch-size 2 --search-scale False"
    assert command("lite", "auto_awq", source, "--work-dir", tmp_path, *flags.split()) == 0
    assert all(text in caplog.text for text in ("batch_size", "search_scale", "quantising: 3 layers"))
    *report, written = capsys.readouterr().out.splitlines()
    assert written.startswith(f"written: {tmp_path}")
    assert [line.split(": ")[0] for line in report[1:]] == ["compared on", "mean KL", "top-1 agreement"]
    assert command("compare", source, tmp_path) == 0
    assert capsys.readouterr().out.splitlines() == report


def test_every_way_in_writes_the_same(source, earlier, tmp_path):
    flags = ["--calib-samples", 16, "--calib-seqlen", 64]
    command("lite", "auto_gptq", source, "--work-dir", tmp_path / "lite", *flags)
    command("quantize", source, "--format", "gptq", "--work-dir", tmp_path / "own", "--threads", 1, *flags)
    auto_gptq(source, tmp_path / "api", calib_samples=16, calib_seqlen=64, device="cpu")
    assert all(contents(folder) == contents(earlier) for folder in tmp_path.iterdir())


def test_the_check_s_text_is_not_the_calibration_s(source, tmp_path, monkeypatch):
    scored, logits = [], _comparison._logits
    monkeypatch.setattr(_comparison, "_logits", lambda *given: scored.append(given[1]) or logits(*given))
    samples = quantized(source, tmp_path, calib_seqlen=256).samples
    assert [len(sample) for sample in samples + scored] == [256] * 32
    assert not {tuple(sample[-16:]) for sample in samples} & {tuple(sample[-16:]) for sample in scored}


def test_progress_tells_the_time_left(monkeypatch, caplog):
    clock = iter([0, 1, 3, 11, 12])
    monkeypatch.setattr("tailrace._loading.progress.time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    progress = Progress("quantising", 32, "layers")
    progress.skip_to(20)
    for done in (21, 22, 23):
        progress.update(done)
    assert caplog.messages == ["quantising: 32 layers", "quantising: 22 of 32 layers, 50 s left"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"w_bits": 8}, "w_bits is 8; set it to 4"),
        ({"w_group_size": -1}, "one of 32, 64, 128"),
        ({"calib_samples": -1}, "calib_samples is -1"),
        ({"calib_seqlen": 5000}, "the model takes 4096"),
        ({"calib_dataset": "wikitext"}, "neither a file nor one of wikitext2"),
        ({"calib_dataset": "c4", "calib_samples": 0}, "would go unused"),
        ({"device": "npu"}, "a GPU such as cuda:1"),
    ],
)
def test_bad_settings(source, tmp_path, settings, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        auto_awq(source, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 192}, "192 inputs, which groups of 128 do not divide. Use --w-group-size 64"),
        ({"hidden_size": 192, "intermediate_size": 96}, "Use --w-group-size 32"),
        ({"intermediate_size": 104}, "No group size suits"),
        ({"group_size": 128}, r"already quantised \(awq\)"),
    ],
)
def test_unsuitable_sources(tmp_path, changes, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        quantized(write_checkpoint(tmp_path / "source", Recipe(layers=1, **changes)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_weight_that_is_not_finite(source, tmp_path):
    tensors = checkpoint_tensors(RECIPE)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.inf
    write_tensors(shutil.copytree(source, tmp_path / "source"), tensors, shards=1)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj\.weight` holds NaN or infinity"):
        quantized(tmp_path / "source", tmp_path / "out", calib_samples=0)


def test_unsuitable_work_folders(source, earlier, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(source)
    (shutil.copytree(earlier, tmp_path / "used") / "notes.txt").write_text("mine")
    (tmp_path / "file").write_text("mine")
    before = contents(source), contents(tmp_path / "used")
    for name, cause in [("link", "is the model itself"), ("used", "holds notes.txt"), ("file", "Not a directory")]:
        with pytest.raises(TailraceError, match=cause):
            quantized(source, tmp_path / name)
    with WorkFolder(tmp_path / "busy").claimed({}), pytest.raises(TailraceError, match="another run is writing"):
        quantized(source, tmp_path / "busy")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    with pytest.raises(TailraceError, match="has 1 MB free"):
        quantized(source, tmp_path / "new" / "out")
    assert before == (contents(source), contents(tmp_path / "used"))
    assert not (tmp_path / "new").exists()


def test_an_interrupted_run_harms_nothing_and_resumes(source, earlier, tmp_path, monkeypatch, device, caplog):
    out = shutil.copytree(earlier, tmp_path / "out")
    interrupted(monkeypatch, 2, source, out, device, overwrite=True)
    assert contents(out) == contents(earlier)
    first, second = sorted(out.glob("*/draft/*.safetensors"))
    written = first.stat().st_mtime_ns
    os.truncate(second, 1000)
    with monkeypatch.context() as patch:
        patch.setattr(_job, "sample_text", None)
        quantized(source, out, device, overwrite=True)
    assert (out / first.name).stat().st_mtime_ns == written
    assert contents(out) == contents(quantized(source, tmp_path / "whole", device).folder)
    assert len(contents(out)) == len(list(out.iterdir()))


def test_other_settings_start_afresh(source, earlier, tmp_path, monkeypatch, caplog):
    interrupted(monkeypatch, 1, source, tmp_path)
    with pytest.raises(CheckpointError, match="quantisation is unfinished"):
        pipeline(tmp_path)
    quantized(source, tmp_path, format="gptq")
    assert "starts afresh" in caplog.text
    assert contents(tmp_path) == contents(earlier)


@pytest.mark.parametrize("later_image", [0, 1])
def test_other_pixels_start_afresh(tmp_path, monkeypatch, caplog, later_image):
    source = write_vision_checkpoint(tmp_path / "source", VisionRecipe("300m", Recipe("internlm2")))
    (tmp_path / "a.jsonl").write_text(json.dumps([user(image_part("a.png"), "What is this?")]))
    for layer, image in enumerate((0, later_image), 1):
        blotches(image).save(tmp_path / "a.png")
        interrupted(monkeypatch, layer, source, tmp_path / "out", calib_dataset=tmp_path / "a.jsonl")
    assert ("starts afresh" in caplog.text, "resuming after layer 1" in caplog.text) == (later_image, not later_image)


@pytest.mark.parametrize("moves", [0, 1, 4])
def test_a_crash_while_the_files_move_up_is_mended(source, earlier, tmp_path, monkeypatch, moves):
    out = shutil.copytree(earlier, tmp_path / "out")
    replace, left = type(out).replace, iter(range(moves))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(type(out), "replace", lambda *paths: sys.exit() if next(left, None) is None else replace(*paths))
        quantized(source, out, overwrite=True)
    assert not (out / "config.json").exists()
    if moves:
        interrupted(monkeypatch, 1, source, out, w_group_size=32, overwrite=True)
    else:
        monkeypatch.setattr(_job, "_quantize_layers", None)
        quantized(source, out)
    with pipeline(out) as pipe:
        assert pipe.backend_config.model_format == "awq"


def test_a_result_that_fails_its_check_replaces_nothing(source, earlier, tmp_path):
    tensors = checkpoint_tensors(RECIPE)
    tensors["model.norm.weight"][0] = torch.nan
    write_tensors(shutil.copytree(source, tmp_path / "source"), tensors, shards=1)
    out = shutil.copytree(earlier, tmp_path / "out")
    with pytest.raises(TailraceError, match="the result failed its check"):
        quantized(tmp_path / "source", out, calib_samples=0, overwrite=True)
    assert contents(out) == contents(earlier)


def test_a_finished_result_is_replaced_only_when_asked(source, earlier, tmp_path, monkeypatch, caplog):
    out, flags = shutil.copytree(earlier, tmp_path / "work_dir"), ["--calib-samples", 0]
    # As earlier releases left it: they copied every file, and listed it in their record.
    record = json.loads((out / "tailrace_quantization.json").read_text())
    (out / "tailrace_quantization.json").write_text(json.dumps(record | {"files": [*record["files"], "train.jsonl"]}))
    (out / "train.jsonl").write_text('"A text."')
    before = contents(out)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgumentError, match=r"work_dir holds a finished result.*--overwrite"):
        command("quantize", source, *flags)
    with pytest.raises(InvalidArgumentError, match="holds a finished result"):
        auto_gptq(source)
    with pytest.raises(InvalidArgumentError, match=r"holds train\.jsonl; name a new"):
        auto_gptq(source, calib_dataset=out / "train.jsonl", overwrite=True)
    assert (contents(out), len(list(out.iterdir()))) == (before, len(before))
    monkeypatch.setattr(_job, "_POOR_KL", 1.0)  # Random weights, uncalibrated, lose more than a real model may.
    assert command("quantize", source, *flags, "--overwrite") == 0
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == "awq"
    assert set(contents(out)) == set(contents(earlier))
    assert "are removed: train.jsonl" in caplog.text


@pytest.mark.parametrize(("kl", "cause"), [(9.0, "too poor to replace"), (float("nan"), "not finite")])
def test_a_poor_result_replaces_nothing(source, earlier, tmp_path, monkeypatch, kl, cause):
    poor = _comparison.Comparison("", 1, kl, None, 0.0, {})
    monkeypatch.setattr(_comparison, "compare", lambda *given, **named: poor)
    out = shutil.copytree(earlier, tmp_path / "out")
    with pytest.raises(TailraceError, match=f"failed its check.*{cause}"):
        quantized(source, out, calib_samples=0, overwrite=True)
    assert contents(out) == contents(earlier)


def test_what_arrives_in_the_work_folder_during_a_run_is_kept(source, tmp_path, monkeypatch):
    def compare(*given, **named):
        (tmp_path / "config.json").write_text("mine")
        return _comparison.Comparison("", 1, 0.01, None, 1.0, {})

    monkeypatch.setattr(_comparison, "compare", compare)
    with pytest.raises(InvalidArgumentError, match=r"holds config\.json, which the quantiser did not write"):
        quantized(source, tmp_path, calib_samples=0, overwrite=True)
    assert contents(tmp_path) == {"config.json": b"mine"}


@pytest.mark.parametrize("size", [0, None])
def test_a_source_that_changes_during_the_run_gives_no_result(source, tmp_path, monkeypatch, size):
    def update(progress, done):
        for file in (tmp_path / "source").glob("*.safetensors"):
            file.write_bytes(file.read_bytes()[:size])

    shutil.copytree(source, tmp_path / "source")
    monkeypatch.setattr(Progress, "update", update)
    with pytest.raises(CheckpointError, match=r"\.safetensors.* Load the model once nothing is writing"):
        quantized(tmp_path / "source", tmp_path / "out", calib_samples=0)
    assert len(list((tmp_path / "out").rglob("*.safetensors"))) == 1


def test_unfinished_work_on_another_model_is_kept(source, tmp_path, monkeypatch):
    other, out = shutil.copytree(source, tmp_path / "other"), tmp_path / "out"
    interrupted(monkeypatch, 2, source, out, calib_samples=0)
    with pytest.raises(InvalidArgumentError, match=r"unfinished work on another model.*--overwrite"):
        quantized(other, out, calib_samples=0)
    assert len(list(out.rglob("*.safetensors"))) == 2
    interrupted(monkeypatch, 1, other, out, calib_samples=0, overwrite=True)
    assert len(list(out.rglob("*.safetensors"))) == 1


def test_only_known_files_are_copied_and_the_rest_are_named(source, tmp_path, monkeypatch, caplog):
    folder, out = shutil.copytree(source, tmp_path / "source"), tmp_path / "out"
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "model.safetensors"}
    kept = {
        "config.json": json.dumps(config | {"auto_map": {"AutoModel": "net.Net", "AutoConfig": "absent.Config"}}),
        "net.py": "import train\nfrom .tower import Tower\nfrom . import (\n    talk as t,\n    ops,\n)\n",
        **dict.fromkeys(["tower.py", "talk.py", "ops.py", "tokenization_x.py"], "from .net import Net"),
        **dict.fromkeys(["LICENSE", "license.md", "MODEL_LICENSE.txt", "NOTICE", "USE_POLICY.md"], "Terms"),
        "additional_chat_templates/tool_use.jinja": "{{ messages }}",
    }
    left = ["train.jsonl", "optimizer.pkl", "train.py", "trainer_state.json", "license_plates.csv", "README.md"]
    left += ["runs/events", "adapter_config.json", "optimizer.pt"]
    for name, text in (kept | dict.fromkeys([*left, ".env", "additional_chat_templates/notes.txt"], "{}")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    interrupted(monkeypatch, 1, folder, out, calib_samples=0)
    (out / "unfinished-quantisation" / "draft" / "train.jsonl").write_text("As earlier releases left it.")
    for overwrite in (False, True):
        quantized(folder, out, calib_samples=0, overwrite=overwrite)
        written = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
        expected = {*kept, *contents(source), "tailrace_quantization.json"}
        assert {name for name in written ^ expected if ".safetensors" not in name} == set()
    told = next(line for line in caplog.messages if line.startswith("not copied"))
    assert told.partition(": ")[2].split(", ") == sorted(name.partition("/")[0] for name in left)
    assert "transformers_weights" not in (out / "config.json").read_text()
    assert "lacks absent.py, which its configs name" in caplog.text


@pytest.mark.parametrize(
    "flags", [["quantize", "--calib-samples", "--calib-seqlen"], ["compare", "--samples", "--seqlen"]]
)
def test_more_tokens_than_fit_are_refused_at_once(tmp_path, flags):
    source = write_checkpoint(tmp_path / "source", dataclasses.replace(RECIPE, layers=1, positions=32768))
    name, count, length = flags
    words = [sys.executable, "-m", "tailrace", name, *[source] * (1 + (name == "compare")), "--device", "cpu"]
    limited = ["bash", "-c", 'ulimit -t 20; exec "$@"', "bash", *words, count, "65536", length, "32768"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    result = subprocess.run(limited, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(rf"2,?147,?483,?648 (calibration )?tokens.*ower {count} or {length}", result.stderr)
    assert not (tmp_path / "work_dir").exists()


def test_a_small_file_suits_any_count_of_samples(source, tmp_path):
    (tmp_path / "a.txt").write_text("The river runs.")
    settings = {"calib_dataset": tmp_path / "a.txt", "calib_samples": 65536, "calib_seqlen": 4096}
    assert len(quantized(source, tmp_path / "out", **settings).samples) == 1


def test_ctrl_c_and_a_full_disk(source, tmp_path):
    (tmp_path / "long.txt").write_text("The river runs. " * 10**5)
    words = [sys.executable, "-m", "lmdeploy", "lite", "auto_awq", source, "--work-dir", tmp_path / "out"]
    words += ["--device", "cpu", "--calib-dataset", tmp_path / "long.txt"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with subprocess.Popen(
        [*words, "--calib-samples", "500"], stderr=subprocess.PIPE, text=True, env=environment
    ) as run:
        next(line for line in run.stderr if "quantising" in line)
        run.send_signal(signal.SIGINT)
        assert "the same command resumes" in run.stderr.read()
    assert run.returncode == 130

    limited = ["bash", "-c", 'ulimit -f 20; exec "$@"', "bash", *words, "--calib-samples", "2"]
    result = subprocess.run(limited, capture_output=True, text=True, env=environment)
    assert result.returncode == 1
    assert "error: Cannot write" in result.stderr
    assert [file.name for file in (tmp_path / "out").rglob("*.*")] == ["identity.json"]


def test_a_model_too_large_for_the_gpu_samples_on_the_cpu(source, monkeypatch, caplog):
    def small_gpu(folder, config, *rest, runner=_running.Runner):
        if config.device == "cuda":
            raise OutOfMemoryError("The model does not fit")
        return runner(folder, config, *rest)

    monkeypatch.setattr(_running, "Runner", small_gpu)
    with _running.loaded(source, _running.Hardware.named("cuda:1", None), 4, 64) as runner:
        assert runner.info.device.startswith("CPU")
    assert "the GPU cannot hold" in caplog.text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", " \r\n")])
def test_calibration_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "a.jsonl").write_bytes((newline + newline.join(LINES)).encode(encoding))
    assert [each.body for each in read_documents(tmp_path / "a.jsonl")] == ["One.", CHAT, "Two.", CHAT]
    (tmp_path / "a.json").write_bytes(f"[{newline}{(',' + newline).join(LINES)}]".encode(encoding))
    assert [each.body for each in read_documents(tmp_path / "a.json")] == ["One.", CHAT, "Two.", CHAT]
    (tmp_path / "a.txt").write_bytes(f"Un{newline}deux".encode(encoding))
    assert [each.body for each in read_documents(tmp_path / "a.txt")] == [f"Un{newline}deux".replace("\r", "")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'{"txet": "a"}', "is no text or chat"),
        (b'{"messages": [{"content": "a"}]}', "is no text or chat"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'"\\ud800"', "surrogate"),
        (b'[{"role": "user", "content": [7]}]', "content holds 7"),
        (b'[{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]', "reads only text"),
    ],
)
def test_a_bad_line_is_named(source, tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf"fine"\r\n\r\n' + line + b'\r\n"fine"')
    with pytest.raises(InvalidArgumentError, match=f"a.jsonl, line 3.*{cause}"):
        quantized(source, tmp_path / "out", calib_dataset=tmp_path / "a.jsonl")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("repeats", [20, 2000])
def test_samples_come_from_all_of_a_text(source, tmp_path, repeats):
    (tmp_path / "a.txt").write_text("river " * repeats + "forest " * repeats)
    outcome = quantized(source, tmp_path / "out", calib_dataset=tmp_path / "a.txt", calib_samples=4, calib_seqlen=16)
    assert [len(sample) for sample in outcome.samples] == [16] * 4
    first, *_, last = map(Tokenizer(source).decode, outcome.samples)
    assert "river" in first
    assert "forest" in last


def test_lmdeploy_s_data_set_names(source, tmp_path, monkeypatch):
    def load_dataset(repository, **arguments):
        if (repository, arguments) != ("openai/gsm8k", {"name": "main", "split": "train", "streaming": True}):
            raise ConnectionError("offline")
        return [{"question": "Two and two?", "answer": "Four."}] * 3

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    samples = quantized(source, tmp_path, calib_dataset="gsm8k").samples
    assert ["Four." in Tokenizer(source).decode(sample) for sample in samples] == [True] * 3
    with pytest.raises(TailraceError, match=r"ptb could not be fetched .*offline.*leave the data set out"):
        read_documents("ptb")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(TailraceError, match="pip install datasets"):
        read_documents("c4")


def test_compare_refuses_other_tokenizers(source, tmp_path):
    with pytest.raises(InvalidArgumentError, match="different tokenizers"):
        command("compare", source, write_checkpoint(tmp_path, Recipe("internlm2", layers=1)))

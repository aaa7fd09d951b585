"""Weights that change under a running engine never change its answers, and never end the process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine
from support.requests import make_request, run
from support.servers import environment, said, threaded, wait_for

# Large enough for its packed weights to be cached.
CACHED = Recipe(group_size=128, vocabulary=32003, hidden_size=512, tied=True)
START = textwrap.dedent("""
    import faulthandler, glob, json, mmap, os, resource, signal, sys
    from support.requests import make_request, run
    from tailrace import _core

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    weights = sys.argv[1] + "/model.safetensors"

    def load(progress=None):
        options = _core.EngineOptions()
        options.device, options.session_len, options.max_batch_size, options.num_threads = "cpu", 4096, 1, 2
        return _core.Engine(sys.argv[1], options, progress)

    def cut_while_generating(engine, path):
        engine.submit([make_request([5, 6], max_new_tokens=4000, stream=True)])
        update = engine.poll(60)[0]
        os.truncate(path, 4096)
        while not update.finish_reason:
            update = engine.poll(60)[0]
        if not update.error_message:  # On a busy machine it may have ended first.
            [update] = run(engine, make_request([5]))
        print(json.dumps([str(path), update.error_message, engine.stats().fault]))
""")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model"), Recipe(seed=seed)) for seed in (0, 1)]


@pytest.fixture
def weights(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "model") / "model.safetensors"


def answer(engine):
    return run(engine, make_request([5, 6, 7], max_new_tokens=8))[0]


def script(folder, text, **variables):
    command = [sys.executable, "-c", START + textwrap.dedent(text), folder]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=90, env=environment(**variables), check=False
    )


def overwrite_and_keep_the_times(other, weights):
    before = weights.stat()
    with weights.open("r+b") as file:
        file.write(other.read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_through_a_mapping(other, weights):
    import mmap

    with weights.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = other.read_bytes()


@pytest.mark.parametrize(
    "change", [shutil.copyfile, shutil.copy2, overwrite_and_keep_the_times, write_through_a_mapping]
)
def test_other_weights_in_the_file_are_an_error_or_have_no_effect(change, weights, originals, device):
    with open_engine(weights.parent, device) as engine, open_engine(originals[0], device) as bystander:
        loaded = answer(engine).token_ids
        change(originals[1] / weights.name, weights)
        after = answer(engine)
        if device == "cpu":
            assert (after.token_ids, after.error_code) == ([], "engine_unavailable")
            assert str(weights) in after.error_message and str(weights) in engine.stats().fault
        else:
            assert after.token_ids == loaded
        assert answer(bystander).token_ids == loaded


def test_what_leaves_the_bytes_alone_leaves_the_answers_alone(weights, originals):
    spare = shutil.copyfile(originals[1] / weights.name, weights.with_name("new"))
    link = weights.with_name("link")
    with open_engine(weights.parent) as engine:
        loaded = answer(engine).token_ids
        for change in (
            weights.touch,
            lambda: weights.chmod(0o400),
            lambda: os.link(weights, link),
            lambda: spare.replace(weights),
            link.unlink,
            lambda: shutil.rmtree(weights.parent),
        ):
            change()
            assert answer(engine).token_ids == loaded


def test_health_fails_before_any_request_comes(weights, originals):
    with threaded(weights.parent) as server:
        assert server.http.get("/health").status_code == 200
        shutil.copyfile(originals[1] / weights.name, weights)
        wait_for(lambda: server.http.get("/health").status_code == 503)
        refusal = server.post("/v1/chat/completions", messages=said())
        assert refusal.status_code == 503 and weights.name in refusal.text


def test_other_weights_during_the_load_are_an_error(weights, originals, device):
    from tailrace import CheckpointError, _core
    from tailrace._loading.libraries import library_folders

    options = _core.EngineOptions()
    options.device, options.library_folders, options.cache_max_entry_count = device, library_folders(), 16
    other = (originals[1] / weights.name).read_bytes()

    def overwrite(done, total):
        with weights.open("r+b") as file:
            file.write(other)

    with open_engine(originals[0], device) as engine:
        expected = answer(engine).token_ids
    try:
        engine = _core.Engine(str(weights.parent), options, overwrite)
    except CheckpointError as error:
        message = str(error)
    else:  # A GPU may have read all of so small a file by its first report.
        assert device == "cuda" and answer(engine).token_ids == expected
        engine.close()
        return
    assert str(weights) in message


@pytest.mark.parametrize("text", ["engine = load()", "engine = load(); faulthandler.enable()"])
def test_a_file_cut_short_in_mid_step_is_an_error(text, weights):
    done = script(weights.parent, f"{text}; cut_while_generating(engine, weights)")
    assert (done.returncode, done.stderr) == (0, "")
    path, error, fault = json.loads(done.stdout)
    assert path in error and path in fault


def test_a_cache_or_checkpoint_cut_short_is_an_error_and_poisons_no_cache(tmp_path):
    folder = write_checkpoint(tmp_path / "model", CACHED)
    text = """
        cache = os.environ["TAILRACE_CACHE_DIR"] + "/*"
        engine = load()
        load().close()  # This marks the cache as used.
        assert not run(engine, make_request([5], max_new_tokens=2))[0].error_message
        cut_while_generating(engine, glob.glob(cache)[0])
        os.remove(glob.glob(cache)[0])
        try:
            load(lambda done, total: glob.glob(cache) and os.truncate(weights, 4096))
        except _core.CheckpointError as error:
            print(json.dumps([weights, str(error), glob.glob(cache)]))
    """
    done = script(folder, text, TAILRACE_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.returncode, done.stderr) == (0, "")
    serving, loading = map(json.loads, done.stdout.splitlines())
    assert serving[0] in serving[1] and serving[0] in serving[2]
    assert loading[0] in loading[1] and loading[2] == []


@pytest.mark.parametrize(
    ("text", "reports"),
    [
        ("faulthandler.enable(); engine = load()", 1),
        ("engine = load(); faulthandler.enable(); run(engine, make_request([5]))", 1),
        ("engine = load(); faulthandler.enable(); run(engine, make_request([5])); faulthandler.disable()", 0),
    ],
)
def test_a_bus_error_of_the_host_program_is_still_its_own(text, reports, weights):
    crash = """
        with open(weights + ".own", "w+b") as file:
            file.truncate(8192)
            mapped = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            mapped[5000]
    """
    done = script(weights.parent, text + textwrap.dedent(crash))
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Fatal Python error: Bus error") == reports


def test_the_host_programs_handler_hears_every_signal_sent_to_it(weights):
    text = """
        signal.signal(signal.SIGBUS, lambda *_: print("heard"))
        engine = load()
        signal.raise_signal(signal.SIGBUS)
        signal.raise_signal(signal.SIGBUS)
    """
    assert script(weights.parent, text).stdout.split() == ["heard", "heard"]

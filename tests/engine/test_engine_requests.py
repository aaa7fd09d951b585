"""How requests end: limits, stops, cancellation, bad input and closing."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine
from support.requests import last_updates, make_request, run
from tailrace import _core
from tailrace._loading.libraries import library_folders

PROMPT = [5, 6, 7]
# Long enough that a request for the rest of it is still running when a test acts.
ENDLESS = {"session_len": 1 << 16, "cache_max_entry_count": 1024}

BAD_FIELDS = [
    ({"prompt": []}, "empty"),
    ({"prompt": [1, 515]}, "515.*0 to 514"),
    ({"prompt": [-1]}, "-1.*0 to 514"),
    ({"prompt": [2**40]}, f"prompt.*{2**40}"),
    ({"prompt": [10**5000]}, "prompt.*out of range"),
    ({"max_new_tokens": -2}, "max_new_tokens is -2"),
    ({"max_new_tokens": -(2**70)}, f"max_new_tokens.*{2**70}"),
    ({"min_new_tokens": -1}, "min_new_tokens is -1"),
    ({"top_k": -1}, "top_k is -1"),
    ({"top_p": 1.5}, "top_p is 1.5.*0 and 1"),
    ({"min_p": -0.1}, "min_p is -0.1"),
    ({"temperature": -1.0}, "temperature is -1"),
    ({"repetition_penalty": 0.0}, "repetition_penalty is 0"),
    *(
        ({name: value}, f"{name} is {value}")
        for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        for value in (math.nan, math.inf)
    ),
    ({"logprobs": 1025}, "logprobs is 1025.*1024"),
    ({"stop_token_ids": [515]}, "stop_token_ids.*515"),
    ({"bad_token_ids": [-3]}, "bad_token_ids.*-3"),
    ({"bad_token_ids": range(515)}, "Every token is banned"),
    ({"logit_bias": {515: 1.0}}, "logit_bias.*515"),
    ({"logit_bias": {3: math.nan}}, r"logit_bias\[3\] is nan"),
    ({"output_logits": "s\udcffme"}, "output_logits.*'generation' or 'all'"),
]
BAD_EMBEDDINGS = [
    ([(0, np.zeros((2, 255)))], "width 255.*256"),
    ([(2, np.zeros((2, 256)))], "outside the prompt of 3"),
    ([(-1, np.zeros((1, 256)))], "outside"),
    ([(0, np.full((1, 256), np.nan))], "NaN"),
    ([(0, np.zeros((2, 256))), (1, np.zeros((1, 256)))], "overlap"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), Recipe(layers=1))


@pytest.fixture
def engine(folder, device):
    with open_engine(folder, device) as opened:
        yield opened


def test_bad_requests_fail_alone(engine):
    cases = [(make_request(**{"prompt": PROMPT} | fields), pattern) for fields, pattern in BAD_FIELDS]
    for spans, pattern in BAD_EMBEDDINGS:
        cases.append((make_request(PROMPT), pattern))
        for first_token, rows in spans:
            cases[-1][0].add_embeddings(first_token, rows.astype(np.float32))
    good = make_request(PROMPT, max_new_tokens=5)
    before, *failures, after = run(engine, good, *(request for request, _ in cases), good)
    for update, (_, pattern) in zip(failures, cases, strict=True):
        assert (update.finish_reason, update.error_code) == ("error", "invalid_request"), pattern
        assert re.search(pattern, update.error_message)
    assert len(before.token_ids) == len(after.token_ids) == 5


def test_lengths_are_cut_to_the_session_or_refused(engine):
    def outcome(length, max_new_tokens):
        (update,) = run(engine, make_request([1] * length, max_new_tokens=max_new_tokens))
        return update.error_code or update.finish_reason, len(update.token_ids)

    assert outcome(250, -1) == outcome(250, 10**30) == ("length", 6)
    assert outcome(255, 5) == ("length", 1)
    assert outcome(256, 0) == ("length", 0)
    assert outcome(256, 1) == outcome(257, 0) == ("context_length_exceeded", 0)
    assert re.search("300 tokens.*256.*session_len", run(engine, make_request([1] * 300))[0].error_message)


def test_stops_bans_and_biases(engine):
    def generate(**fields):
        (update,) = run(engine, make_request(PROMPT, **{"max_new_tokens": 8} | fields))
        return update.token_ids, update.finish_reason

    favourites = {9: 1000.0, 4: 500.0}
    assert generate(logit_bias=favourites) == ([9] * 8, "length")
    assert generate(logit_bias=favourites, bad_token_ids=[9, 9]) == ([4] * 8, "length")
    assert generate(logit_bias=favourites, stop_token_ids=[9]) == ([9], "stop")
    assert generate(logit_bias=favourites, stop_token_ids=[9], max_new_tokens=1) == ([9], "stop")
    assert generate(logit_bias=favourites, stop_token_ids=[9], min_new_tokens=3) == ([4, 4, 4, 9], "stop")
    assert generate(temperature=1e-300) == generate(temperature=2.0, top_k=1) == generate()
    assert generate(temperature=2.0, seed=-1, top_k=10**20) == generate(temperature=2.0, seed=2**64 - 1)
    assert generate(temperature=2.0, seed=1) != generate(temperature=2.0, seed=2)


def test_a_stream_adds_up_to_the_whole(engine):
    fields = {"max_new_tokens": 70, "logprobs": 1000}
    (whole,) = run(engine, make_request(PROMPT, **fields))
    engine.submit([make_request(PROMPT, stream=True, **fields)])
    updates = engine.poll(120)
    while updates[-1].finish_reason is None:
        updates += engine.poll(120)
    assert [token for update in updates for token in update.token_ids] == whole.token_ids
    assert [top for update in updates for top in update.top_logprobs] == whole.top_logprobs
    assert [next(iter(top.items())) for top in whole.top_logprobs] == list(
        zip(whole.token_ids, whole.logprobs, strict=True)
    )
    assert len(whole.top_logprobs[0]) == 515


def test_cancelling_frees_pages_and_lets_the_next_request_run(folder, device):
    with open_engine(folder, device, max_batch_size=1, **ENDLESS) as engine:
        endless = make_request(PROMPT, max_new_tokens=-1, stream=True)
        ids = engine.submit([endless, endless, make_request(PROMPT, max_new_tokens=3)])
        assert engine.poll(120)[0].token_ids
        for request_id in (ids[1], ids[0], ids[0], 12345):
            engine.cancel(request_id)
        assert [update.finish_reason for update in last_updates(engine, ids)] == ["abort", "abort", "length"]
        assert engine.stats().pages_in_use == 0
        assert engine.poll(0) == []


def test_closing_aborts_and_then_refuses(folder, device):
    with open_engine(folder, device, max_batch_size=2, **ENDLESS) as engine:
        ids = engine.submit([make_request(PROMPT, max_new_tokens=-1)] * 3)
    assert [update.finish_reason for update in last_updates(engine, ids)] == ["abort"] * 3
    assert engine.poll(math.inf) == []
    assert run(engine, make_request(PROMPT))[0].error_code == "engine_unavailable"
    engine.cancel(ids[0])
    engine.close()


def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path, device):
    weights = write_checkpoint(tmp_path, Recipe()) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.embed_tokens.weight"][500] = math.inf
    save_file(tensors, weights)
    good = make_request(PROMPT, max_new_tokens=20, bad_token_ids=[500], logprobs=0)
    with open_engine(tmp_path, device, enable_prefix_caching=True) as engine:
        failed, beside = run(engine, make_request([1] * 100 + [500] + [1] * 100), good)
        assert engine.stats().pages_cached == 0
        # These take over the pages that the failure filled.
        later = run(engine, good, good, good, good)
    assert failed.error_code == "internal_error"
    assert "dtype='bfloat16'" in failed.error_message
    for update in [beside, *later]:
        assert update.finish_reason == "length"
        assert np.isfinite(update.logprobs).all()


@pytest.mark.parametrize(
    ("settings", "error", "pattern"),
    [
        ({"session_len": 2**31}, _core.InvalidArgumentError, f"session_len.*{2**31}"),
        ({"max_batch_size": -1}, ValueError, "max_batch_size is -1"),
        ({"max_prefill_token_num": 0}, ValueError, "max_prefill_token_num is 0"),
        ({"cache_max_entry_count": math.nan}, ValueError, "cache_max_entry_count is nan"),
        ({"cache_max_entry_count": 1.5}, ValueError, "cache_max_entry_count is 1.5"),
        ({"cache_max_entry_count": 1e30}, _core.OutOfMemoryError, "cache_max_entry_count asks for"),
        ({"session_len": 2000}, _core.OutOfMemoryError, "2000.*cache_max_entry_count to 32.*session_len to 1024"),
        ({"device": "t\udcffu"}, _core.TailraceError, "auto, cuda or cpu"),
    ],
)
def test_bad_settings_are_refused(folder, settings, error, pattern):
    with pytest.raises(error, match=pattern), open_engine(folder, **settings):
        pass


def test_a_session_beyond_the_models_limit_is_a_warning(folder):
    with open_engine(folder, session_len=4096, cache_max_entry_count=65) as engine:
        assert engine.info.warnings == []
    with open_engine(folder, session_len=4097, cache_max_entry_count=65) as engine:
        assert re.search("4097.*4096", engine.info.warnings[0])


def test_what_the_progress_callback_raises_ends_the_load(folder, device):
    def interrupt(bytes_read, bytes_in_all):
        assert 0 <= bytes_read <= bytes_in_all
        raise KeyboardInterrupt

    options = _core.EngineOptions()
    options.device = device
    options.library_folders = library_folders()
    with pytest.raises(KeyboardInterrupt):
        _core.Engine(str(folder), options, interrupt)


EXITS_WHILE_BUSY = """
import os, sys, threading
from tailrace import _core

options, request = _core.EngineOptions(), _core.Request()
options.device, options.session_len, options.cache_max_entry_count = "cpu", 1 << 16, 1024
request.prompt, request.max_new_tokens, request.stream = [1], -1, True
engine = _core.Engine(sys.argv[1], options, None)
engine.submit([request])
engine.poll(120)
if os.fork() == 0:
    del engine
    sys.exit()
assert os.wait()[1] == 0

def read(engine):
    while True:
        engine.poll(0.0001)

threading.Thread(target=read, args=[engine], daemon=True).start()
"""


def test_a_script_and_its_fork_can_exit_while_the_engine_runs(folder):
    subprocess.run([sys.executable, "-c", EXITS_WHILE_BUSY, folder], check=True, timeout=120)

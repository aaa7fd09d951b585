"""No caller holds up the others, and the engine's figures say where the time went."""

import argparse
import time

import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine
from support.requests import last_updates, make_request, run
from support.servers import threaded, wait_for
from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), Recipe())


@pytest.mark.parametrize("limits", [{"max_batch_size": 4}, {"max_batch_size": 64, "cache_max_entry_count": 6}])
def test_a_chat_goes_ahead_of_a_long_list(folder, limits):
    config = TurbomindEngineConfig(device="cpu", session_len=256, num_threads=1, **limits)
    with pipeline(folder, config) as pipe:
        long = GenerationConfig(max_new_tokens=200, ignore_eos=True)
        replies = pipe.stream_infer([f"Prompt {index}" for index in range(2048)], long)
        next(replies)
        assert pipe("Hello", GenerationConfig(max_new_tokens=4, ignore_eos=True)).generate_token_len == 4
        assert pipe._runner.engine.stats().waiting > 1024
        replies.close()


def test_long_lists_of_logprobs_come_in_slices_behind_other_news(folder):
    fields = {"max_new_tokens": 40, "logprobs": 64, "prompt_logprobs": True, "prompt_top_logprobs": 20}
    with open_engine(folder) as engine:
        [whole] = run(engine, make_request(range(100), **fields))
        *heavy, light = engine.submit([make_request(range(100), **fields)] * 3 + [make_request([5], max_new_tokens=41)])
        wait_for(lambda: not (stats := engine.stats()).running and not stats.waiting)
        turns = [engine.poll(60, 500)]
        while sum(bool(update.finish_reason) for turn in turns for update in turn) < 4:
            turns.append(engine.poll(60, 500))
    assert light in [update.request_id for turn in turns[:2] for update in turn]
    assert {update.request_id for turn in turns[:3] for update in turn} >= {*heavy}
    for turn in turns:
        assert sum(len(top) for update in turn for top in update.top_logprobs + update.prompt_top_logprobs) <= 564
    slices = [update for turn in turns for update in turn if update.request_id == heavy[1]]
    assert [update.finish_reason for update in slices] == [None] * (len(slices) - 1) + ["length"]
    for name in ("token_ids", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
        assert [value for update in slices for value in getattr(update, name)] == getattr(whole, name)


def test_a_reply_that_came_in_slices_is_whole(folder):
    with pipeline(folder, TurbomindEngineConfig(device="cpu", session_len=256)) as pipe:
        plain = pipe("Hello", GenerationConfig(max_new_tokens=100, ignore_eos=True))
        listed = pipe("Hello", GenerationConfig(max_new_tokens=100, ignore_eos=True, logprobs=250))
    assert (listed.text, listed.token_ids) == (plain.text, plain.token_ids)
    assert [len(top) for top in listed.logprobs] == [250] * 100


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A prompt that a CPU takes in one step, of up to 512 tokens, lasts long enough to time."""
    return write_checkpoint(tmp_path_factory.mktemp("deep"), Recipe(layers=24))


def test_a_requests_running_time_includes_its_first_step(deep):
    with open_engine(deep, session_len=512, cache_max_entry_count=16, num_threads=1) as engine:
        start = time.perf_counter()
        [update] = last_updates(engine, engine.submit([make_request([5] * 500, max_new_tokens=1)]))
        running = update.running_seconds
        assert running > time.perf_counter() - start - running


def test_an_idle_server_counts_a_prefill_as_no_queue_time(deep):
    with threaded(deep, {"session_len": 512, "cache_max_entry_count": 16}) as server:
        server.answer("/v1/completions", prompt=[5] * 500, max_tokens=1)
        queue, prefill = (server.metric(f"request_{stage}_time_seconds_sum") for stage in ("queue", "prefill"))
    assert queue < prefill


def test_each_step_is_counted_at_its_own_size(folder, monkeypatch):
    monkeypatch.setenv("TAILRACE_SPECULATION", "off")
    with threaded(folder, {"max_prefill_token_num": 150}) as server:
        server.answer("/v1/completions", prompt=[5] * 180, max_tokens=9, ignore_eos=True)
        assert server.pipe._runner.engine.step_sizes() == {150: 1, 30: 1, 1: 8}
        lines = [line for line in server.http.get("/metrics").text.split("\n") if "iteration_tokens_total_b" in line]
    steps = {line.split('le="')[1].split('"')[0]: float(line.split()[-1]) for line in lines}
    assert [steps[bound] for bound in ("1.0", "20.0", "50.0", "100.0", "200.0")] == [8, 8, 9, 9, 10]


def test_the_heads_rough_copy_can_be_left_out(tmp_path, device):
    from tailrace.cli import model_flags

    folder = write_checkpoint(tmp_path, Recipe(group_size=128, vocabulary=32003, layers=1))
    parser = argparse.ArgumentParser()
    model_flags.add_arguments(parser)
    found = []
    for flags in ([], ["--disable-head-shortlist"]):
        words = [str(folder), "--device", device, "--cache-max-entry-count", "8", *flags]
        with model_flags.open_pipeline(parser.parse_args(words)) as pipe:
            found.append((pipe("Hello", GenerationConfig(max_new_tokens=8)).token_ids, pipe._runner.info.weight_bytes))
    assert found[0][0] == found[1][0]
    if device == "cpu":  # A GPU counts the copy among its scratch memory.
        assert found[0][1] - found[1][1] >= 32003 * 256 // 2

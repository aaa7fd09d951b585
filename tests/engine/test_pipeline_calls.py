"""The shapes of calls, their errors and their lifetimes, on a tiny random model."""

import _thread
import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from support.checkpoints import Recipe, write_checkpoint
from support.text_folders import edit_json, write_words
from tailrace import (
    ChatTemplateConfig,
    CheckpointError,
    GenerationConfig,
    InvalidArgumentError,
    PytorchEngineConfig,
    TailraceError,
    TurbomindEngineConfig,
    pipeline,
)
from tailrace._generation_config import EngineGenerationConfig
from tailrace.text.reply import ReplyText

SHORT = GenerationConfig(max_new_tokens=6, ignore_eos=True)
# Far longer than any test waits.
ENDLESS = GenerationConfig(max_new_tokens=None, ignore_eos=True)
RECIPE = Recipe(positions=200_000)


def load(folder, **fields):
    return pipeline(folder, TurbomindEngineConfig(**{"device": "cpu", "num_threads": 1} | fields))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), RECIPE)


@pytest.fixture(scope="module")
def pipe(folder):
    with load(folder) as pipe:
        yield pipe


def wait_until_running(pipe, count):
    deadline = time.monotonic() + 30
    while (stats := pipe._runner.engine.stats()).running + stats.waiting != count:
        assert time.monotonic() < deadline, f"{stats.running} requests are running, not {count}"
        time.sleep(0.005)


def test_prompt_shapes(pipe):
    conversation = [{"role": "user", "content": "a river"}]
    alone = pipe("a river", SHORT)
    assert pipe(conversation, SHORT) == alone
    assert pipe(["a river"], SHORT) == pipe.batch_infer([conversation], SHORT, use_tqdm=True) == [alone]
    assert pipe("a river", request_output_len=6, ignore_eos=True) == alone
    assert pipe([]) == []


def test_each_prompt_has_its_own_config_and_place(pipe):
    configs = [GenerationConfig(max_new_tokens=count, ignore_eos=True) for count in (9, 0, 4)]
    assert [(r.index, r.generate_token_len) for r in pipe(["a", "b", "c"], configs)] == [(0, 9), (1, 0), (2, 4)]


def test_a_stream_joins_to_the_whole_and_ends_with_an_empty_item(pipe):
    prompts = ["a river", "the sea"]
    for items in (pipe.stream_infer(prompts, SHORT), pipe.stream_infer(prompts, None, SHORT)):
        items = list(items)
        for whole in pipe(prompts, SHORT):
            *deltas, last = (item for item in items if item.index == whole.index)
            assert "".join(delta.text for delta in deltas) == whole.text
            assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
            assert not any(delta.finish_reason for delta in deltas)
            assert (last.text, last.finish_reason, last.generate_token_len) == ("", "length", 6)
    assert list(pipe.stream_infer("a", gen_config=SHORT, stream_response=False)) == [pipe("a", SHORT)]


def test_seeds(pipe):
    def draw(seed):
        config = GenerationConfig(max_new_tokens=24, ignore_eos=True, temperature=2, random_seed=seed)
        return [response.token_ids for response in pipe(["a", "a"], config)]

    assert draw(7)[0] == draw(7)[1] != draw(8)[0]
    unseeded = draw(None)
    assert unseeded[0] != unseeded[1]


def test_penalties_and_biases_apply_to_greedy_decoding(pipe):
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 1.5, "frequency_penalty": 0.4}
    biases = dict.fromkeys(range(300, 320), 12)
    config = GenerationConfig(
        max_new_tokens=80, ignore_eos=True, output_logits="generation", logit_bias=biases, **penalties
    )
    response = pipe("a river", config, do_preprocess=False)
    prompt, reply = pipe.tokenizer.encode("a river"), response.token_ids
    for step, logits in enumerate(response.logits):
        scores = RepetitionPenaltyLogitsProcessor(1.2)(torch.tensor([prompt + reply[:step]]), logits[None])[0]
        counts = torch.tensor(reply[:step], dtype=torch.long).bincount(minlength=len(logits))
        scores = scores - 1.5 * (counts > 0) - 0.4 * counts
        scores[300:320] += 12
        assert reply[step] == scores[: pipe._runner.vocabulary.codec.size].argmax()  # Later rows have no token.
    assert len(reply) == 80


def test_a_repeated_prompt_is_served_from_the_cache(pipe):
    first, again = (pipe("x" * 150, SHORT, do_preprocess=False) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens, again.token_ids) == (0, 128, first.token_ids)


def test_a_fault_in_detokenising_ends_and_cancels_only_its_request(pipe, monkeypatch):
    monkeypatch.setattr(ReplyText, "_stop_in", lambda *_: 1 / 0)
    bad, good = pipe(["a", "b"], [GenerationConfig(max_new_tokens=None, min_new_tokens=10**5, stop_words=["x"]), SHORT])
    assert (bad.error_code, good.finish_reason) == ("internal_error", "length")
    wait_until_running(pipe, 0)


def test_words_as_ids(pipe):
    first, second = pipe("a", SHORT).token_ids[:2]
    assert pipe("a", EngineGenerationConfig(stop_words=[second])).token_ids == [first]
    assert pipe("a", EngineGenerationConfig(bad_words=[first], max_new_tokens=1)).token_ids != [first]


def test_a_bad_prompt_fails_alone(folder, caplog):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    prompts = ["word " * 100, image, ("a", object()), [{"content": "a"}], "a\ud800", "a", "a"]
    configs = [ENDLESS] * 5 + [GenerationConfig(bad_token_ids=[515]), ENDLESS]
    with load(folder, session_len=64) as pipe:
        *bad, good = pipe(prompts, configs)
    codes = ["context_length_exceeded"] + ["unsupported_feature"] * 2 + ["invalid_request"] * 3
    assert [(r.finish_reason, r.error_code) for r in bad] == [("error", code) for code in codes]
    assert all(response.error_message in caplog.text for response in bad)
    assert str(bad[0].input_token_len) in bad[0].error_message
    assert (good.finish_reason, good.input_token_len + good.generate_token_len) == ("length", 64)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda pipe: pipe(5), "5 is no prompt"),
        (lambda pipe: pipe([["a", "b"]]), "is no prompt"),
        (lambda pipe: pipe(["a"], [SHORT, SHORT]), "2 items for 1 prompts"),
        (lambda pipe: pipe("a", {"top_k": 1}), "set it to None or a GenerationConfig"),
        (lambda pipe: pipe("a", max_new_tokens=1), "set it in gen_config"),
        (lambda pipe: pipe("a", adapter_name=3), "adapter_name is 3"),
        (lambda pipe: pipe.stream_infer("a", tool=[]), "did you mean 'tools'"),
        (lambda pipe: pipe.chat(["a", "b"]), "one prompt"),
        (lambda pipe: pipe.get_ppl([5]), "at least 2"),
        (lambda pipe: pipe.get_ppl([[5, 6], [5, 515]]), "sequence 1: .*515"),
        (lambda pipe: pipe.get_logits("text"), "input_ids"),
        (lambda pipe: pipe.get_logits([1, 2], [[[[0.0]]]], [[(0, 1)]]), "rows of 256"),
    ],
)
def test_a_bad_call_raises(pipe, call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(pipe)


def test_a_config_changed_later_is_checked_again(pipe, folder):
    config = GenerationConfig(stop_words=["a"])
    config.stop_words.append(3)
    with pytest.raises(InvalidArgumentError, match="stop_words"):
        pipe("a", config)
    engine_config = TurbomindEngineConfig()
    engine_config.session_length = 64
    with pytest.raises(InvalidArgumentError, match="did you mean 'session_len'"):
        pipeline(folder, engine_config)


def test_many_threads_and_a_running_event_loop(pipe):
    prompts = [f"river {number}" for number in range(24)]
    expected = [response.token_ids for response in pipe(prompts, SHORT)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: pipe(prompt, SHORT).token_ids, prompts)) == expected

    async def in_a_loop():
        return pipe(prompts[0], SHORT).token_ids

    assert asyncio.run(in_a_loop()) == expected[0]


def test_an_abandoned_stream_cancels(pipe):
    stream = pipe.stream_infer(["a", "b"], ENDLESS)
    next(stream)
    wait_until_running(pipe, 2)
    del stream
    wait_until_running(pipe, 0)


def test_ctrl_c_ends_a_call_and_cancels_it(pipe):
    interrupter = threading.Thread(target=lambda: (wait_until_running(pipe, 1), _thread.interrupt_main()))
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        pipe("a", ENDLESS)
    interrupter.join()
    wait_until_running(pipe, 0)
    assert pipe("a", SHORT).finish_reason == "length"


def test_an_aborted_turn_stays_out_of_the_history(pipe):
    session = pipe.session()
    stream = pipe.chat("a", session, ENDLESS, stream_response=True)
    next(stream)
    session.abort()
    assert list(stream)[-1].finish_reason == session.response.finish_reason == "abort"
    assert session.history == []


def test_closing_aborts_what_runs_and_refuses_more(folder):
    pipe = load(folder)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(pipe, "a", ENDLESS)
        wait_until_running(pipe, 1)
        pipe.close()
        assert running.result().finish_reason == "abort"
    pipe.close()
    for call in (lambda: pipe("a"), lambda: pipe.get_ppl([1, 2])):
        with pytest.raises(TailraceError, match="closed"):
            call()


def test_a_dropped_pipeline_is_freed_once_its_streams_are(folder):
    gc.disable()
    try:
        pipe = load(folder)
        thread, stream = pipe._runner.dispatcher._thread, pipe.stream_infer("a", SHORT)
        session = pipe.chat("a", gen_config=SHORT)
        del pipe
        assert list(stream)[-1].finish_reason == session.response.finish_reason == "length"
        assert not thread.is_alive()
    finally:
        gc.enable()


def test_each_release_s_way_to_load(folder, caplog):
    config = PytorchEngineConfig(device_type="cpu", tp=2, block_size=32, eager_mode=True, session_len=99)
    with pipeline(str(folder), "vicuna", config) as old, pipeline(folder, config, ChatTemplateConfig("vicuna")) as new:
        assert old.chat_template.user == new.chat_template.user == "USER: "
        assert (old.model_name, new.model_name) == ("vicuna", str(folder))
        assert old.session_len == new.backend_config.session_len == new.async_engine.session_len == 99
    assert caplog.text.count("no effect here: block_size, eager_mode") == 2
    assert "tp=2 allows 2 devices; using the one" in caplog.text


def test_several_ranks_are_named_and_give_the_same_reply(folder, caplog):
    with load(folder) as whole, load(folder, tp=3, devices=[0, 0, 0]) as sharded:
        assert sharded("a river", SHORT).token_ids == whole("a river", SHORT).token_ids
    assert "across 3 ranks: rank 0 on CPU" in caplog.text


def test_logged_prompts_are_cut(folder, caplog):
    with pipeline(folder, TurbomindEngineConfig(device="cpu"), log_level="INFO", max_log_len=3) as pipe:
        pipe("a river", SHORT)
    assert caplog.messages[-1].endswith("tokens: 'a r'")


@pytest.mark.parametrize(("family", "stop"), [("internlm2", "<|im_end|>"), ("glm4", "<|observation|>")])
def test_a_family_stops_on_its_templates_tokens(tmp_path, family, stop):
    with load(write_checkpoint(tmp_path, Recipe(family=family))) as pipe:
        response = pipe("a", GenerationConfig(logit_bias={pipe.tokenizer.encode(stop)[-1]: 100}))
    assert (response.finish_reason, response.token_ids) == ("stop", [])


def test_the_benchmarks_checkpoint_and_generation_config(tmp_path):
    write_words(write_checkpoint(tmp_path, RECIPE))
    edit_json(tmp_path / "generation_config.json", eos_token_id=[400, 9999])
    with load(tmp_path) as pipe:
        response = pipe("w3 w4 w5", SHORT, do_preprocess=False)
        assert (response.input_token_len, response.generate_token_len) == (3, 6)
        assert response.text.split() == [f"w{token}" for token in response.token_ids]
        assert pipe("w3", GenerationConfig(logit_bias={400: 100})).finish_reason == "stop"
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        load(tmp_path)

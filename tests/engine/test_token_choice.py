"""Which ids may be drawn: only those with a token, those that a request allows, and those that its grammar does."""

import json
import re
import sys

import numpy as np
import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine
from support.requests import make_request, run
from support.tool_calls import with_pattern
from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline
from tailrace.text.grammar import Grammar
from tailrace.text.token_masks import TokenMasks
from tailrace.text.vocabulary import load_vocabulary

WIDTH = Recipe.vocabulary
HOT = {"do_sample": True, "temperature": 2.0, "top_k": 0, "top_p": 1.0, "random_seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen"), Recipe(family="qwen2"))


def open_pipeline(folder, device):
    return pipeline(folder, TurbomindEngineConfig(device=device, session_len=256, cache_max_entry_count=32))


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def compiled(folder, pattern):
    vocabulary = load_vocabulary(folder)
    grammar = Grammar("response_format", vocabulary.control_ids)
    masks = TokenMasks(grammar.finish(grammar.answer(with_pattern(pattern))), vocabulary, WIDTH, [])
    return masks.compiled, vocabulary


def constrained(grammar, prompt, **fields):
    request = make_request(prompt, **fields)
    request.set_grammar(grammar)
    return request


@pytest.mark.parametrize("gap", [0, 5, 100])
def test_an_id_with_no_token_is_neither_drawn_nor_listed_but_keeps_its_score(gap, tmp_path, device):
    folder = write_checkpoint(tmp_path, Recipe(family="qwen2"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words.update({word: token + gap for word, token in words.items() if token >= 200})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    tokens = sorted(words.values())
    unused = sorted({*range(WIDTH)} - {*tokens})
    usual = {"max_new_tokens": 60, "ignore_eos": True}
    configs = [
        GenerationConfig(**usual, **HOT, logprobs=20, output_logits="generation"),
        GenerationConfig(**usual),
        GenerationConfig(**usual, **HOT | {"top_k": 5}, repetition_penalty=1.5),
        GenerationConfig(**usual, **HOT | {"top_p": 0.9}, logit_bias={unused[0]: 100, unused[-1]: 100}),
        GenerationConfig(**usual, logit_bias={tokens[-1]: 100}),
    ]
    with open_pipeline(folder, device) as pipe:
        replies = pipe(["A river"] * len(configs), configs)
    for reply in replies:
        assert len(reply.token_ids) == 60 and not {*reply.token_ids} & {*unused}
    assert {*replies[-1].token_ids} == {tokens[-1]}
    scores = log_softmax(replies[0].logits)
    assert np.isin(scores.argmax(axis=1), unused).any()
    for token, listed, row in zip(replies[0].token_ids, replies[0].logprobs, scores, strict=True):
        best = sorted(tokens, key=row.__getitem__)[-20:]
        assert listed == pytest.approx({other: row[other] for other in (*best, token)}, abs=1e-3)


def test_the_quantisers_own_text_has_only_tokens(folder):
    from tailrace.lite._own_text import sample_text

    with open_pipeline(folder, "cpu") as pipe:
        samples = sample_text(pipe._runner, "comparison", 4, 64)
        assert max(map(max, samples)) < pipe._runner.vocabulary.codec.size < WIDTH


def test_a_draw_is_the_best_of_the_allowed_ids(folder, device):
    allowed = [3, 31, 32, 200, WIDTH - 1]
    with open_engine(folder, device) as engine:
        greedy, hot, refused = run(
            engine,
            make_request([5, 6], max_new_tokens=20, allowed_token_ids=allowed, output_logits="generation"),
            make_request([5, 6], max_new_tokens=99, allowed_token_ids=allowed, bad_token_ids=[3], temperature=1e4),
            make_request([5, 6], allowed_token_ids=[WIDTH]),
        )
    assert greedy.token_ids == [allowed[best] for best in greedy.logits[:, allowed].argmax(axis=1)]
    assert {*hot.token_ids} == {*allowed[1:]}
    assert "allowed_token_ids holds the token id" in refused.error_message


def test_each_place_of_a_prompt_lists_its_best_tokens(folder, device):
    fields = {"max_new_tokens": 0, "prompt_logprobs": True, "output_logits": "all"}
    with open_engine(folder, device, max_prefill_token_num=50) as engine:
        scored, refused = run(engine, *(make_request(range(120), prompt_top_logprobs=n, **fields) for n in (20, 21)))
    for listed, row in zip(scored.prompt_top_logprobs, log_softmax(scored.logits[:-1]), strict=True):
        assert list(listed.values()) == pytest.approx(np.sort(row)[:-21:-1], abs=1e-3)
        assert list(listed.values()) == pytest.approx(row[list(listed)], abs=1e-3)
    assert "between 0 and 20" in refused.error_message


@pytest.mark.parametrize("devices", [[0], [0, 0]], ids=["whole", "sharded"])
def test_a_grammar_costs_no_step_and_late_masks_change_no_token(folder, devices, device):
    pattern = "([a-m]{3} [0-9]{2},)*"
    grammar, vocabulary = compiled(folder, pattern)
    answers, stats = [], []
    for wait in (100.0, 0.0):
        settings = {"batch_invariant": True, "mask_wait_seconds": wait, "speculative_method": "none"}
        with open_engine(folder, device, devices=devices, **settings) as engine:
            fields = {"max_new_tokens": 80, "temperature": 1.0, "logprobs": 0}
            requests = [constrained(grammar, [5, 6, seed], seed=seed, **fields) for seed in range(3)]
            updates = run(engine, *requests, make_request([7], **fields))
            answers.append([(update.token_ids, update.logprobs) for update in updates])
            stats.append(engine.stats())
    assert (stats[0].steps, stats[0].late_masks) == (80, 0)
    assert answers[0] == answers[1]
    for tokens, _ in answers[0][:3]:
        assert re.fullmatch(pattern, vocabulary.to_bytes(tokens, False).decode().rpartition(",")[0] + ",")


def test_masks_are_made_while_python_is_busy(folder):
    import ctypes

    grammar, _ = compiled(folder, "[a-z]*")
    hold_the_gil = ctypes.PyDLL(None).usleep
    with open_engine(folder, speculative_method="none") as engine:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1000)
        try:
            engine.submit([constrained(grammar, [5], max_new_tokens=30)])
            for _ in range(6000):
                if engine.stats().steps >= 30:
                    break
                hold_the_gil(10_000)
            steps = engine.stats().steps
        finally:
            sys.setswitchinterval(interval)
    assert steps >= 30


def test_a_pattern_may_hold_a_nul(folder):
    grammar, vocabulary = compiled(folder, "a\0b")
    with open_engine(folder) as engine:
        [update] = run(engine, constrained(grammar, [5]))
    assert (vocabulary.to_bytes(update.token_ids, False), update.finish_reason) == (b"a\0b", "complete")

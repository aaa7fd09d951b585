"""What a training loop asks of a pipeline, on a tiny random model."""

import numpy as np
import pytest
import torch

from support.servers import smallest_model
from tailrace import GenerationConfig, InvalidArgumentError, Response, TurbomindEngineConfig, pipeline

SHORT = GenerationConfig(max_new_tokens=6, ignore_eos=True)
IDS = [5, 6, 7]


def sampled(**fields):
    return GenerationConfig(max_new_tokens=12, ignore_eos=True, temperature=2, top_k=0, **fields)


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    folder = smallest_model(tmp_path_factory.mktemp("model"))
    with pipeline(folder, TurbomindEngineConfig(device="cpu", num_threads=1)) as pipe:
        yield pipe


def test_a_reply_s_prompt_ids_give_the_same_reply(pipe):
    wanted = pipe("a river", SHORT)
    ids = wanted.prompt_token_ids
    assert len(ids) == wanted.input_token_len
    assert "prompt_token_ids" not in f"{wanted} {wanted!r}"
    tensor = torch.tensor(ids)
    for given in (ids, tuple(ids), np.array(ids, np.int32), list(np.array(ids)), tensor, list(tensor)):
        reply = pipe(given, SHORT)
        assert (reply.token_ids, reply.prompt_token_ids) == (wanted.token_ids, ids)
    for batch in ([ids, "a river"], (ids, tensor), np.array([ids, ids]), torch.stack([tensor, tensor])):
        assert [reply.token_ids for reply in pipe(batch, SHORT)] == [wanted.token_ids] * 2
    assert pipe((5, 6), SHORT).prompt_token_ids == [5, 6]


def test_bad_ids_fail_alone(pipe):
    bad = [[5, -100], [2**70], [True], [5, "a"], [5.0], torch.ones(2), np.array([True]), np.array([], int)]
    *failed, huge, good = pipe([*bad, range(10**12), IDS], SHORT)
    assert [reply.error_code for reply in failed] == ["invalid_request"] * len(bad)
    assert "-100 at position 1" in failed[0].error_message
    assert (huge.error_code, good.finish_reason) == ("context_length_exceeded", "length")


def test_n_gives_each_prompt_s_replies_in_order_each_with_its_seed(pipe):
    prompts, configs = [IDS, [-1], "a river"], [sampled(n=n, random_seed=2**64 - 2) for n in (3, 2, 2)]
    replies = pipe(prompts, configs)
    assert [reply.index for reply in replies] == list(range(7))
    wanted = [
        pipe(prompt, sampled(random_seed=seed)).token_ids
        for prompt, config in zip(prompts, configs, strict=True)
        for seed in (2**64 - 2, 2**64 - 1, 0)[: config.n]
    ]
    assert [reply.token_ids for reply in replies] == wanted
    streamed = [Response("", 0, 0) for _ in replies]
    for item in pipe.stream_infer(prompts, configs):
        streamed[item.index].extend(item)
    assert [(r.token_ids, r.prompt_token_ids) for r in streamed] == [(r.token_ids, r.prompt_token_ids) for r in replies]
    assert len({tuple(reply.token_ids) for reply in pipe(IDS, sampled(n=4))}) == 4


def test_a_prompt_s_images_are_read_once_for_all_its_replies(pipe, caplog):
    with caplog.at_level("INFO", "tailrace"):
        replies = pipe(("a", "absent.png"), sampled(n=3))
    assert [(reply.index, reply.error_code) for reply in replies] == [(i, "unsupported_feature") for i in range(3)]
    assert caplog.text.count("absent.png") == 1


def test_greedy_replies_come_with_a_warning(pipe, caplog):
    first, second = pipe(IDS, GenerationConfig(n=2, max_new_tokens=3))
    assert first.token_ids == second.token_ids
    assert "do_sample=True" in caplog.text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda pipe: pipe.chat(IDS), "no token ids"),
        (lambda pipe: pipe.chat("a", gen_config=sampled(n=2)), "one reply"),
        (lambda pipe: pipe.stream_infer("a", pipe.session(), sampled(n=2)), "one reply"),
        (lambda pipe: pipe(IDS, enable_thinking=True), "not token ids"),
        (lambda pipe: pipe(np.zeros((1, 2, 2), int)), "is no prompt"),
    ],
)
def test_a_bad_call_raises(pipe, call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(pipe)

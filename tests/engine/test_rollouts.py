"""What a training loop asks of a pipeline, on a tiny random model."""

import asyncio

import numpy as np
import pytest
import torch

from support.servers import smallest_model, wait_for
from tailrace import GenerationConfig, InvalidArgumentError, Response, TurbomindEngineConfig, pipeline
from tailrace._runtime.repetition import RepetitionWatch

SHORT = GenerationConfig(max_new_tokens=6, ignore_eos=True)
ENDLESS = GenerationConfig(max_new_tokens=None, ignore_eos=True)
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


@pytest.mark.parametrize(("size", "threshold", "fewest"), [(1, 4, 0), (3, 2, 0), (4, 3, 0), (1, 1, 9), (1000, 2, 0)])
def test_a_reply_ends_where_its_last_tokens_have_stood_often_enough(pipe, size, threshold, fewest):
    fields = {"max_new_tokens": 60, "temperature": 2, "random_seed": 1, "allowed_token_ids": [8, 9]}
    free = pipe(IDS, GenerationConfig(**fields)).token_ids
    grams = [free[end - size : end] if end >= size else None for end in range(61)]
    ends = [end for end in range(max(size, fewest), 61) if grams[: end + 1].count(grams[end]) >= threshold]
    config = GenerationConfig(
        **fields, repetition_ngram_size=size, repetition_ngram_threshold=threshold, min_new_tokens=fewest
    )
    reply = pipe(IDS, config)
    assert (reply.token_ids, reply.finish_reason) == ((free[: ends[0]], "stop") if size < 60 else (free, "length"))
    assert [token for item in pipe.stream_infer(IDS, config) for token in item.token_ids] == reply.token_ids
    config.ignore_eos = True
    assert pipe(IDS, config).token_ids == free


def test_only_the_last_1024_tokens_count_as_repetition(pipe):
    for gap, end in ((1020, 1024), (1021, None)):
        assert RepetitionWatch(2, 2, 0).end_in([0, 1, *range(2, gap + 2), 0, 1]) == end
    for size, threshold in ((3, 0), (1000, 26)):
        with pytest.raises(InvalidArgumentError, match="repetition_ngram_size"):
            pipe(IDS, GenerationConfig(repetition_ngram_size=size, repetition_ngram_threshold=threshold))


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


def test_return_ppl_scores_the_prompt(pipe):
    ids = list(range(5, 150))
    config = GenerationConfig(max_new_tokens=3, ignore_eos=True, return_ppl=True)
    wanted = pytest.approx(pipe.get_ppl(ids)[0], rel=1e-4)
    assert pipe(ids, SHORT).ppl is None
    scored, short = pipe([ids, [5]], config)
    assert scored.ppl == wanted
    assert "at least 2" in short.error_message
    assert list(pipe.stream_infer(ids, config))[-1].ppl == wanted


async def collected(items):
    return [item async for item in items]


def test_generate_gives_what_infer_does(pipe):
    wanted = pipe("a river", SHORT)

    async def run():
        return await asyncio.gather(
            collected(pipe.generate("a river", 1, SHORT, sequence_start=True, sequence_end=True, step=0)),
            collected(pipe.generate(None, 2, SHORT, input_ids=torch.tensor([wanted.prompt_token_ids]))),
            collected(pipe.generate("a river", gen_config=SHORT, stream_response=False)),
        )

    streamed, from_ids, [whole] = asyncio.run(run())
    assert "".join(item.response for item in streamed) == whole.to_response().text == wanted.text
    assert [token for item in from_ids for token in item.token_ids] == wanted.token_ids
    assert [item.finish_reason for item in streamed] == [None] * (len(streamed) - 1) + ["length"]


@pytest.mark.parametrize("how", ["cancel", "break", "abort"])
def test_generate_s_request_ends_with_its_reader(pipe, how):
    session = pipe.session()

    async def read():
        async for _ in pipe.generate(IDS, session, ENDLESS):
            if how == "break":
                break
            (session.abort if how == "abort" else asyncio.current_task().cancel)()

    async def run():
        [outcome] = await asyncio.gather(read(), return_exceptions=True)
        assert isinstance(outcome, asyncio.CancelledError if how == "cancel" else type(None))
        [job] = jobs
        await asyncio.to_thread(wait_for, lambda: job.finished)
        assert job._given < 30_000

    dispatcher, jobs = pipe._runner.dispatcher, []
    submit = dispatcher.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatcher, "submit", lambda given, sink: (jobs.extend(given), submit(given, sink)))
        asyncio.run(run())
    assert session.response.finish_reason == ("abort" if how == "abort" else None)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "exactly one"),
        ({"messages": ["a", "b"]}, "one prompt"),
        ({"input_ids": "a"}, "token ids"),
        ({"input_ids": []}, "at least one"),
        ({"messages": "a", "session_id": SHORT}, "session_id"),
        ({"messages": "a", "sequence_end": False}, "keeps no history"),
        ({"messages": "a", "tool": []}, "did you mean"),
    ],
)
def test_a_bad_call_of_generate_raises(pipe, keywords, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        asyncio.run(collected(pipe.generate(**keywords)))

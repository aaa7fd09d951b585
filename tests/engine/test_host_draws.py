"""Logits processors, and logprobs of the distribution that was drawn from, against transformers' processors."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
import transformers

from support.checkpoints import Recipe, write_checkpoint
from support.hybrid_checkpoints import hybrid_model
from support.matching import open_engine, random_prompts
from support.requests import last_updates, make_request
from support.saved_models import AWKWARD, save_model, sharp_model
from support.training import RECIPE
from tailrace import GenerationConfig, InvalidArgumentError, TurbomindEngineConfig, pipeline

IDS = [5, 6, 7, 8] * 15
SAMPLED = GenerationConfig(
    max_new_tokens=12,
    ignore_eos=True,
    temperature=1.5,
    top_k=30,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.3,
    random_seed=3,
    logprobs=5,
    output_logits="generation",
)


def unchanged(input_ids, logits):
    return logits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), Recipe(**RECIPE))


def opened(folder, device, **settings):
    settings = {"num_threads": 1, "batch_invariant": True, "cache_max_entry_count": 0.01} | settings
    return pipeline(folder, TurbomindEngineConfig(device=device, **settings))


@pytest.mark.parametrize(
    "more",
    [
        {"return_ppl": True, "presence_penalty": 0.5, "logit_bias": {9: 3}},
        {"do_sample": False, "output_logits": "all"},
        {"ignore_eos": False, "response_format": {"type": "regex_schema", "regex_schema": "[a-z]{9}"}},
    ],
)
def test_a_processor_that_changes_nothing_gives_the_same_reply(folder, device, more):
    plain = dataclasses.replace(SAMPLED, **more)
    with opened(folder, device) as pipe:
        wanted, reply = pipe([IDS, IDS], [plain, dataclasses.replace(plain, logits_processors=[unchanged])])
    assert (reply.token_ids, reply.finish_reason, reply.ppl) == (wanted.token_ids, wanted.finish_reason, wanted.ppl)
    assert torch.equal(reply.logits, wanted.logits)
    assert reply.logprobs == [pytest.approx(each, abs=1e-4) for each in wanted.logprobs]


def test_processors_see_the_whole_sequence_and_run_in_order(folder, device):
    seen = []

    def count_on(input_ids, logits):
        seen.append(input_ids.tolist())
        logits[input_ids[-1] + 1] = 1e4
        return logits

    def skip_one(input_ids, logits):
        return logits.roll(1)

    config = GenerationConfig(max_new_tokens=3, logprobs=0, logits_processors=[count_on, skip_one])
    with opened(folder, device) as pipe:
        items = list(pipe.stream_infer([20, 30], config))
        own = pipe.get_logits([20, 30])[0, -1].log_softmax(-1)
    assert [token for item in items for token in item.token_ids] == [32, 34, 36]
    assert seen == [[20, 30], [20, 30, 32], [20, 30, 32, 34]]
    assert items[0].logprobs[0] == {32: pytest.approx(own[32].item(), abs=1e-3)}


def test_a_bad_processor_fails_its_own_request(folder):
    faults = {
        "raised ZeroDivisionError": lambda ids, logits: 1 / 0,
        "raised SystemExit": lambda ids, logits: sys.exit(1),
        "returned NoneType": lambda ids, logits: None,
        "returned the shape (1, ": lambda ids, logits: logits[None],
        "no NaN": lambda ids, logits: logits * torch.nan,
        "is banned": lambda ids, logits: logits - torch.inf,
        "": unchanged,
    }
    configs = [dataclasses.replace(SAMPLED, logits_processors=[each]) for each in faults.values()]
    with opened(folder, "cpu") as pipe:
        *failed, good = pipe([IDS] * len(faults), configs)
    assert good.finish_reason == "length"
    for words, reply in zip(faults, failed, strict=False):
        assert reply.error_code == "invalid_request"
        assert words in reply.error_message
    with pytest.raises(InvalidArgumentError, match="logits_processors"):
        GenerationConfig(logits_processors=["a.b"])


@pytest.mark.parametrize("make", [lambda: sharp_model("qwen2"), lambda: hybrid_model("qwen3_5_text")])
def test_tokens_from_the_host_are_computed_as_drawn_ones_even_when_preempted(make, device, tmp_path):
    folder = save_model(make(), tmp_path)
    prompts, drawn = random_prompts([60] * 3, AWKWARD["vocab_size"]), {}
    with open_engine(folder, device, batch_invariant=True, cache_max_entry_count=6, session_len=256) as engine:
        requests = [make_request(each, max_new_tokens=80, processes_logits=True) for each in prompts]
        running = set(engine.submit(requests))
        while running:
            for update in engine.poll(5):
                drawn.setdefault(update.request_id, []).extend(update.token_ids)
                if update.finish_reason:
                    running.remove(update.request_id)
                elif update.unprocessed_logits is not None:
                    # The second best, so that the device's own draw is always overruled.
                    logits = update.unprocessed_logits[0]
                    engine.supply_logits(update.request_id, np.where(logits == logits.max(), -np.inf, logits))
        assert engine.stats().preemptions > 0
        for prompt, (_, tokens) in zip(prompts, sorted(drawn.items()), strict=True):
            request = make_request(prompt, max_new_tokens=80, replayed_tokens=tokens, output_logits="generation")
            [replayed] = last_updates(engine, engine.submit([request]))
            assert np.argsort(replayed.logits)[:, -2].tolist() == tokens


@pytest.mark.parametrize("processors", [None, [lambda input_ids, logits: logits / 2]])
def test_processed_logprobs_are_those_of_transformers_processors(folder, device, processors):
    with opened(folder, device, logprobs_mode="processed_logprobs") as pipe:
        config = dataclasses.replace(SAMPLED, logits_processors=processors, allowed_token_ids=list(range(4, 200)))
        reply, quiet = pipe([IDS, IDS], [config, dataclasses.replace(config, output_logits=None)])
        greedy = pipe(IDS, GenerationConfig(max_new_tokens=30, logprobs=3, ignore_eos=True))
    assert greedy.logprobs == [{token: 0} for token in greedy.token_ids]
    assert (quiet.logprobs, quiet.logits) == (reply.logprobs, None)
    steps = transformers.LogitsProcessorList(
        [
            *(processors or ()),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.PrefixConstrainedLogitsProcessor(lambda *_: config.allowed_token_ids, 1),
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.01),
        ]
    )
    for place, (token, listed) in enumerate(zip(reply.token_ids, reply.logprobs, strict=True)):
        wanted = steps(torch.tensor([IDS + reply.token_ids[:place]]), reply.logits[None, place])[0].log_softmax(-1)
        best = [each for each in wanted.topk(5).indices.tolist() if wanted[each] > -torch.inf]
        assert listed == pytest.approx({each: wanted[each].item() for each in (*best, token)}, abs=1e-4)


def test_processed_logprobs_ignore_drafts(folder, device):
    fields = {"max_new_tokens": 60, "temperature": 2.0, "allowed_token_ids": [5, 6], "frequency_penalty": 0.05}
    request, updates = make_request(IDS, logprobs=2, sampled_logprobs=True, **fields), []
    for settings in ({"speculative_method": "none"}, {"fixed_drafts": True}):
        with open_engine(folder, device, batch_invariant=True, **settings) as engine:
            updates += last_updates(engine, engine.submit([request]))
            accepted = engine.stats().accepted_drafts
    assert accepted > 0
    assert updates[0].top_logprobs == updates[1].top_logprobs
    assert [np.exp(list(each.values())).sum() for each in updates[1].top_logprobs] == pytest.approx([1] * 60, abs=1e-5)

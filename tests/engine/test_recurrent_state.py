"""A delta net's state cannot be rewound, yet the cache, the scheduler and drafts change no bit of any answer."""

import functools
import random

import numpy as np
import pytest
import torch

from support.chats import chat_with
from support.checkpoint_tokenizers import write_byte_level
from support.hybrid_checkpoints import FULL, LINEAR, TINY, Mtp, hybrid_model, save_hybrid
from support.matching import MEAN_KL_LIMITS, open_engine, random_prompts
from support.requests import make_request, run
from support.saved_models import AWKWARD

VOCABULARY = AWKWARD["vocab_size"]
PAGE = 64
# The letters w to z, in the byte-level tokenizer.
FAVOURITES = [89, 90, 91, 92]
ROOMY = {"session_len": 512, "cache_max_entry_count": 256, "num_threads": 1, "speculative_method": "none"}
DRAFTS = 3
DRAFTING = {"fixed_drafts": True, "num_speculative_tokens": DRAFTS}
# As Qwen3.5's: the prompt ends in an open thought, and earlier replies come back without theirs.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model nearly always says one of four tokens, so that drafts are often right, and often wrong."""
    model = hybrid_model("qwen3_5_text", **TINY)
    head = model.lm_head.weight
    loud = 4 * head[:2]
    head *= 0.05
    head[FAVOURITES] = torch.cat([loud, -loud])
    folder = save_hybrid(model, tmp_path_factory.mktemp("hybrid"), mtp=Mtp(model, **TINY))
    write_byte_level(folder)
    return folder


def text(length, seed=0):
    return random.Random(1000 * seed + length).choices(FAVOURITES, k=length)


def ask(prompt, count=20):
    return make_request(prompt, max_new_tokens=count, temperature=1.0, seed=len(prompt), logprobs=4)


@pytest.fixture(scope="module")
def assert_as_alone(folder):
    """Runs the prompts together, and compares each with a run by itself, in one chunk, with no cache and no drafts."""
    with open_engine(folder, **ROOMY) as plain:
        alone = functools.cache(lambda prompt, count: run(plain, ask(list(prompt), count))[0])

        def check(engine, prompts, counts=None):
            asked = list(zip(prompts, counts or [20] * len(prompts), strict=True))
            updates = run(engine, *(ask(*each) for each in asked))
            for (prompt, count), update in zip(asked, updates, strict=True):
                expected = alone(tuple(prompt), count)
                assert len(update.token_ids) == count, update.error_message
                assert (update.token_ids, update.top_logprobs) == (expected.token_ids, expected.top_logprobs)
            return updates

        yield check


@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 64])
@pytest.mark.parametrize("caching", [False, True])
def test_chunk_edges(tokens, caching, folder, assert_as_alone):
    with open_engine(folder, max_prefill_token_num=tokens, enable_prefix_caching=caching, **ROOMY) as engine:
        assert_as_alone(engine, [text(1), text(4), text(150)])
        [again] = assert_as_alone(engine, [text(150)])
    assert again.cached_tokens == 2 * PAGE * caching


@pytest.mark.parametrize(("length", "cached"), [(PAGE + 15, 0), (PAGE + 16, PAGE), (3 * PAGE + 30, 3 * PAGE)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prefix_hit_starts_from_a_snapshot(length, cached, ranks, folder, assert_as_alone):
    with open_engine(folder, enable_prefix_caching=True, devices=[0] * ranks, **ROOMY) as engine:
        [first] = run(engine, ask(text(length)))
        again, twin = run(engine, ask(text(length)), ask(text(length)))
        assert again.top_logprobs == twin.top_logprobs == first.top_logprobs
        # If there is no snapshot, the twin waits for one.
        assert (again.cached_tokens, twin.cached_tokens) == (cached, cached or PAGE)
        if ranks == 1:
            assert assert_as_alone(engine, [text(length) + text(9)])[0].cached_tokens >= cached


def test_cached_pages_are_never_used_without_their_state(folder, assert_as_alone):
    """The second prompt shares pages at which nothing was saved. It shows the third where to start."""
    shared = text(2 * PAGE + 5)
    with open_engine(folder, enable_prefix_caching=True, **ROOMY) as engine:
        updates = [assert_as_alone(engine, [[*shared, seed, *text(150, seed)]])[0] for seed in range(3)]
    assert [update.cached_tokens for update in updates] == [0, 0, 2 * PAGE]


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("method", ["none", "lookup", "qwen3_5_mtp"])
def test_preemption(method, caching, folder, assert_as_alone):
    settings = {"cache_max_entry_count": 10, "speculative_method": method, "enable_prefix_caching": caching}
    with open_engine(folder, **ROOMY | settings | ({} if method == "none" else DRAFTING)) as engine:
        assert_as_alone(engine, [text(90, seed) for seed in range(3)], [200] * 3)
        assert engine.stats().preemptions > 0


def test_a_state_follows_its_request_from_row_to_row(folder, assert_as_alone):
    """Early requests end first, so that the others move up and newcomers take over used states."""
    with open_engine(folder, max_batch_size=3, **ROOMY) as engine:
        assert_as_alone(engine, [text(5 + seed, seed) for seed in range(7)], [2, 9, 30, 4, 25, 1, 12])


@pytest.fixture(params=["lookup", "qwen3_5_mtp"])
def drafting(request, folder):
    settings = ROOMY | DRAFTING | {"speculative_method": request.param, "enable_prefix_caching": True}
    with open_engine(folder, **settings) as engine:
        yield engine
        stats = engine.stats()
        assert 0 < stats.accepted_drafts < stats.draft_tokens


def test_accepted_and_rejected_drafts(drafting, assert_as_alone):
    first, *_ = assert_as_alone(drafting, [text(100), text(9), text(58)], [150] * 3)
    assert min(drafting.stats().accepted_by_position[:DRAFTS]) > 0
    assert assert_as_alone(drafting, [text(100) + first.token_ids])[0].cached_tokens > 0


def test_a_prompt_as_long_as_a_verifying_step_is_still_a_prompt(drafting, assert_as_alone):
    for length in range(1, DRAFTS + 3):
        assert_as_alone(drafting, [text(length)], [40])
        assert_as_alone(drafting, [text(30), text(length, 1)])


def test_a_step_without_drafts_follows_one_that_accepted_some(folder):
    """The reply copies its prompt, so all its drafts are kept. But a step that takes in a newcomer verifies none."""
    reply = random.Random(0).sample(range(VOCABULARY), 80)
    prompt, newcomers = [*reply, 0], [ask(text(5, seed), 2) for seed in range(12)]
    request = make_request(prompt, replayed_tokens=reply, max_new_tokens=len(reply), output_logits="generation")
    with open_engine(folder, **ROOMY) as engine:
        [expected] = run(engine, request)
    with open_engine(folder, **ROOMY | DRAFTING | {"speculative_method": "lookup", "max_batch_size": 2}) as engine:
        found, *_ = run(engine, request, *newcomers)
        stats = engine.stats()
    assert stats.accepted_drafts > len(reply) / 2
    assert stats.steps > len(reply) / (DRAFTS + 1) + len(newcomers) / 2
    np.testing.assert_array_equal(found.logits, expected.logits)


def test_a_long_reply_does_not_drift_from_float32(tmp_path):
    """One head never forgets and learns slowly, so a state in 16 bits would lose its updates."""
    count = 20_000
    sizes = {"layer_types": [LINEAR, FULL], "num_attention_heads": 1, "num_key_value_heads": 1}
    model = hybrid_model("qwen3_5_text", **TINY | sizes, max_position_embeddings=2 * count)
    delta_net = model.model.layers[0].linear_attn
    delta_net.A_log[:] = -9
    model.model.embed_tokens.weight[:, 0] = 4
    model.model.layers[0].input_layernorm.weight[0] = 0
    delta_net.in_proj_b.weight[:, 0] = -2
    [tokens] = random_prompts([count + 1], VOCABULARY)
    request = make_request(tokens[:1], replayed_tokens=tokens[1:], max_new_tokens=count, output_logits="generation")
    settings = ROOMY | {"session_len": count + 1, "cache_max_entry_count": 400}
    with open_engine(save_hybrid(model, tmp_path), **settings) as engine:
        [update] = run(engine, request)
    with torch.inference_mode():
        expected = model(torch.tensor([tokens[:-1]]), use_cache=False, logits_to_keep=500).logits[0].log_softmax(1)
    found = torch.from_numpy(np.array(update.logits[-500:])).log_softmax(1)
    assert (expected.exp() * (expected - found)).sum(1).mean() < MEAN_KL_LIMITS["float16"] / 10


def assert_turns_recompute_little(folder, chat, **settings):
    messages, generator = [{"role": "system", "content": "Answer in few words. " * 20}], random.Random(0)

    def words(most):
        return "".join(generator.choices("abcdef ", k=generator.randrange(5, most))).strip()

    last_reply = None
    with open_engine(folder, **ROOMY | {"session_len": 8192, "enable_prefix_caching": True} | settings) as engine:
        for _ in range(10):
            question, thought, answer = words(150), words(200), words(100)
            messages.append({"role": "user", "content": question})
            prompt = chat.prompt(messages, variables={"enable_thinking": True})
            reply, kept, asked = chat.vocabulary.encode([f"{thought}\n</think>\n\n{answer}", answer, question])
            [update] = run(engine, make_request(prompt, replayed_tokens=reply, max_new_tokens=len(reply)))
            if last_reply is not None:
                assert len(prompt) - update.cached_tokens <= last_reply + len(asked) + 128
            messages.append({"role": "assistant", "content": answer, "reasoning_content": thought})
            last_reply = len(reply if thought in chat.text(chat.prompt([*messages, messages[-2]])) else kept)


@pytest.mark.parametrize("method", ["none", "qwen3_5_mtp"])
def test_each_turn_of_a_chat_recomputes_little(method, folder, tmp_path):
    assert_turns_recompute_little(folder, chat_with(tmp_path, FORGETFUL, "ordinary tokens"), speculative_method=method)


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"])
def test_and_so_it_does_under_the_published_templates(name, folder, shared_checkpoints, tmp_path):
    template = (shared_checkpoints / name / "chat_template.jinja").read_text()
    assert_turns_recompute_little(folder, chat_with(tmp_path, template, "ordinary tokens"))

"""`return_routed_experts` gives transformers' choices, wherever a token was computed and whatever ended the reply."""

import functools
import random

import numpy as np
import pytest
import torch

import tailrace
from support.checkpoint_tokenizers import write_byte_level
from support.expert_checkpoints import routed_model, save_routed
from support.fixed_drafts import fixed_drafts
from support.hybrid_checkpoints import hybrid_model
from support.matching import open_engine, random_prompts
from support.requests import make_request, run
from support.saved_models import AWKWARD
from support.servers import events, smallest_model, threaded, threaded_proxy

NO_EXPERT = 65535
VOCABULARY = AWKWARD["vocab_size"]
QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MODELS = {
    "a dense layer": lambda: routed_model("qwen3_moe", torch.float16, **QWEN, num_hidden_layers=3, mlp_only_layers=[1]),
    "a shared expert": lambda: routed_model("qwen2_moe", torch.float16, **QWEN, shared_expert_intermediate_size=64),
    "a window": lambda: routed_model("mixtral", torch.float16, num_local_experts=5, sliding_window=70),
    "a hybrid": lambda: hybrid_model("qwen3_next", torch.float16, **QWEN, shared_expert_intermediate_size=64),
}
LOGGING = {"enable_return_routed_experts": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        model = save_routed(MODELS[name](), folder, torch.float16)
        write_byte_level(folder)
        return folder, model

    return save


def assert_routes(model, tokens, routes):
    """For every token but the last. transformers does not promise an order within a layer."""
    wanted = np.full((len(tokens) - 1, len(model.model.layers), model.config.num_experts_per_tok), NO_EXPERT)

    def note(index, _module, arguments):
        wanted[:, index] = arguments[1].numpy()

    hooks = [
        layer.mlp.experts.register_forward_pre_hook(functools.partial(note, index))
        for index, layer in enumerate(model.model.layers)
        if hasattr(layer.mlp, "experts")
    ]
    model(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    np.testing.assert_array_equal(np.sort(routes), np.sort(wanted))


def check(engine, model, prompts, **fields):
    fields = {"max_new_tokens": 40, "routed_experts": True} | fields
    updates = run(engine, *(make_request(prompt, **fields) for prompt in prompts))
    for prompt, update in zip(prompts, updates, strict=True):
        assert update.finish_reason == "length", update.error_message
        assert_routes(model, prompt + update.token_ids, update.routed_experts)
    return updates


@pytest.mark.parametrize("name", MODELS)
def test_chunks_and_cached_prefixes(name, device, saved):
    folder, model = saved(name)
    prompts = random_prompts([150, 1, 70], VOCABULARY)
    with open_engine(folder, device, **LOGGING, enable_prefix_caching=True, max_prefill_token_num=64) as engine:
        run(engine, make_request(prompts[0], max_new_tokens=1))  # It does not ask, and still serves those that do.
        assert check(engine, model, prompts)[0].cached_tokens == 128


@pytest.mark.parametrize("ep", [1, 2])
def test_sharded_among_ranks(ep, device, saved):
    folder, model = saved("a dense layer")
    with open_engine(folder, device, **LOGGING, tp=2, ep=ep, devices=[0, 0]) as engine:
        check(engine, model, random_prompts([50, 9], VOCABULARY))


def test_drafts_that_are_kept_and_rejected(device, saved):
    folder, model = saved("a dense layer")
    generator = random.Random(0)
    phrase = [generator.randrange(VOCABULARY) for _ in range(12)]
    reply = [token if generator.random() < 0.8 else 7 for token in phrase * 8]
    with open_engine(folder, device, **LOGGING, speculative_method="lookup", fixed_drafts=True) as engine:
        check(engine, model, [phrase * 4, phrase * 2], max_new_tokens=len(reply), replayed_tokens=reply)
        assert 0 < engine.stats().accepted_drafts < engine.stats().draft_tokens


def test_preemption_and_prefixes_from_the_host(device, saved):
    folder, model = saved("a dense layer")
    prompts = random_prompts([70] * 4, VOCABULARY)
    settings = {"enable_prefix_caching": True, "cache_max_entry_count": 6, "host_cache_gb": 0.02}
    with open_engine(folder, device, **LOGGING, **settings) as engine:
        check(engine, model, prompts, max_new_tokens=160)
        before = engine.stats()
        check(engine, model, prompts[:1])
        assert before.preemptions > 0 and engine.stats().host_hit_tokens > before.host_hit_tokens


@pytest.fixture(scope="module")
def server(saved):
    with fixed_drafts(), threaded(saved("a dense layer")[0], LOGGING, enable_abort_handling=True) as served:
        yield served


def test_python_gives_a_row_for_every_token_but_the_last_however_the_reply_ends(server, saved):
    pipe, model, prompt = server.pipe, saved("a dense layer")[1], list(range(40, 60))
    config = functools.partial(tailrace.GenerationConfig, max_new_tokens=30, return_routed_experts=True)
    [whole] = pipe([prompt], config(ignore_eos=True))
    assert whole.routed_experts.dtype == np.uint16
    for ending in (
        {"stop_token_ids": whole.token_ids[9:10]},
        {"stop_token_ids": whole.token_ids[9:10], "include_stop_str_in_output": True},
        {"stop_token_ids": whole.token_ids[:1]},
        {"stop_words": [whole.text[8:11]]},
        {"max_new_tokens": 0},
        {"logits_processors": [lambda _, logits: -logits], "max_new_tokens": 5},
        {"response_format": {"type": "regex_schema", "regex_schema": "[a-z]{6}"}},
    ):
        [reply] = pipe([prompt], config(**ending))
        assert len(reply.token_ids) < 30
        assert_routes(model, prompt + reply.token_ids, reply.routed_experts)
    streamed = functools.reduce(tailrace.Response.extend, pipe.stream_infer([prompt], config(ignore_eos=True)))
    np.testing.assert_array_equal(streamed.routed_experts, whole.routed_experts)
    assert pipe([prompt], config(return_routed_experts=False))[0].routed_experts is None


def test_they_follow_a_sleep_and_new_weights(saved):
    folder, model = saved("a shared expert")
    prompt, config = list(range(40, 140)), tailrace.GenerationConfig(max_new_tokens=3, return_routed_experts=True)
    with tailrace.pipeline(folder, tailrace.TurbomindEngineConfig(device="cpu", **LOGGING)) as pipe:
        [before] = pipe([prompt], config)
        pipe.sleep(1)
        pipe.wakeup()
        np.testing.assert_array_equal(pipe([prompt], config)[0].routed_experts, before.routed_experts)
        name = "model.layers.0.mlp.gate.weight"
        pipe.update_weights([(name, model.get_parameter(name).flip(0).half())])
        after = pipe([prompt], config)[0].routed_experts
    np.testing.assert_array_equal(after[:100, 0], QWEN["num_experts"] - 1 - before.routed_experts[:100, 0])


@pytest.mark.parametrize("stream", [False, True])
def test_lmdeploy_s_three_routes_give_them_once(server, saved, stream):
    prompt = list(range(40, 60))
    fields = {"input_ids": prompt, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True, "stream": stream}
    with threaded_proxy(server.url) as proxy:
        for path, more, parts_of in (
            ("/generate", {}, lambda reply: [reply | reply["meta_info"]]),
            ("/v1/chat/completions", {"messages": []}, lambda reply: reply["choices"]),
            ("/v1/messages", {"messages": []}, lambda reply: [reply]),
        ):
            answer = proxy.answer(path, **fields, **more, return_routed_experts=True)
            parts = [part for reply in (answer if stream else [answer]) for part in parts_of(reply)]
            [routes] = (part["routed_experts"] for part in parts if part.get("routed_experts"))
            tokens = [token for part in parts for token in part.get("output_ids", ())]
            assert_routes(saved("a dense layer")[1], prompt + tokens, routes)


def test_an_aborted_rollout_has_them(server, saved):
    fields = {"input_ids": [5, 6], "max_tokens": 4000, "ignore_eos": True, "return_routed_experts": True}
    with server.http.stream("POST", "/generate", json=fields | {"stream": True}) as response:
        lines = response.iter_lines()
        first = next(lines)
        server.answer("/abort_request", abort_all=True)
        replies = events("\n".join([first, *lines]))
    assert replies[-1]["meta_info"]["finish_reason"] == {"type": "abort"}
    tokens = [token for reply in replies for token in reply["output_ids"]]
    assert_routes(saved("a dense layer")[1], [5, 6, *tokens], replies[-1]["meta_info"]["routed_experts"])


def test_where_they_cannot_be_had_the_request_is_told_why(server, saved, tmp_path):
    refusal = server.post("/v1/completions", prompt="Hello", return_routed_experts=True)
    assert refusal.status_code == 400 and "only on /generate" in refusal.text
    for folder, engine, reason in (
        (saved("a dense layer")[0], {}, "--enable-return-routed-experts"),
        (smallest_model(tmp_path), LOGGING, "has no experts"),
    ):
        with threaded(folder, engine) as served:
            refusal = served.post("/generate", prompt="Hello", return_routed_experts=True)
            assert refusal.status_code == 400 and reason in refusal.text

"""Requests that run together, and the settings that batch, chunk, cache and preempt them."""

from support.matching import kl_limit, open_engine, random_prompts
from support.requests import make_request, run

NEW_TOKENS = 90
ROOMY = {"session_len": 320, "cache_max_entry_count": 64, "max_batch_size": 8}
SETTINGS = {
    "alone": {"max_batch_size": 1},
    "crowd": {},
    "chunked": {"max_prefill_token_num": 7},
    "cached": {"enable_prefix_caching": True, "max_batch_size": 2},
    "preempted": {"cache_max_entry_count": 9},
    "all": {"cache_max_entry_count": 8, "enable_prefix_caching": True, "max_prefill_token_num": 50},
}


def crowd():
    shared, *endings = random_prompts([130, 1, 20, 61, 62, 63, 64], 515)
    prompts = endings[:4] + [shared + ending for ending in endings]
    fields = {"max_new_tokens": NEW_TOKENS, "output_logits": "generation", "logprobs": 3, "repetition_penalty": 1.2}
    return [make_request(prompt, temperature=1.0, seed=seed, **fields) for seed, prompt in enumerate(prompts)]


def run_crowd(folder, device, **settings):
    with open_engine(folder, device, **ROOMY | settings) as engine:
        updates = run(engine, *crowd())
        stats = engine.stats()
        assert [len(update.token_ids) for update in updates] == [NEW_TOKENS] * len(updates), updates[0].error_message
        assert (stats.preemptions > 0) == ("cache_max_entry_count" in settings)
        assert any(update.cached_tokens for update in updates) == ("enable_prefix_caching" in settings)
        assert stats.pages_in_use == stats.running == stats.waiting == 0
        return updates, kl_limit(engine, device)


def bits(updates):
    return [(update.token_ids, update.top_logprobs, update.logits.tobytes()) for update in updates]

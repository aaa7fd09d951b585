"""Compares the engine's logits with transformers' over a prompt and the decode steps after it."""

import contextlib
import os
import random
from dataclasses import dataclass

import numpy as np
import torch

from support.requests import last_updates, make_request
from tailrace import _core
from tailrace._loading.libraries import library_folders

DECODE_STEPS = 32
MEAN_KL_LIMITS = {"float16": 0.0002, "bfloat16": 0.002, "awq on the CPU": 0.01}
# One wrong row among thousands would vanish in a mean.
WORST_ROW_FACTOR = 50

# PyTorch ignores a container's CPU quota, and these models are too small to gain from many threads.
_TEST_PROCESSES = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
torch.set_num_threads(min(8, max(1, _core.default_thread_count() // _TEST_PROCESSES)))


@contextlib.contextmanager
def open_engine(folder, device="cpu", **settings):
    options = _core.EngineOptions()
    defaults = {"session_len": 256, "max_batch_size": 4, "cache_max_entry_count": 16, "enable_prefix_caching": False}
    defaults["activations"] = "16bit"  # References never round theirs.
    for name, value in {"device": device, "library_folders": library_folders(), **defaults, **settings}.items():
        setattr(options, name, value)
    engine = _core.Engine(str(folder), options, None)
    try:
        yield engine
    finally:
        engine.close()


def kl_limit(engine, device):
    quantised_on_cpu = device == "cpu" and engine.info.model_format != "hf"
    return MEAN_KL_LIMITS["awq on the CPU" if quantised_on_cpu else engine.info.dtype]


def random_prompts(lengths, vocabulary):
    generator = random.Random(repr(lengths))
    return [[generator.randrange(vocabulary) for _ in range(length)] for length in lengths]


@dataclass
class Run:
    prompt_length: int
    tokens: list[int]  # All that were fed to the model.
    logits: np.ndarray  # A row for each.


def generate(engine, prompts):
    """Runs the prompts together. Tokens are sampled, since greedy text from random weights soon repeats."""
    fields = {"max_new_tokens": DECODE_STEPS + 1, "temperature": 1.0, "output_logits": "all"}
    requests = [make_request(prompt, seed=seed, **fields) for seed, prompt in enumerate(prompts)]
    runs = []
    for prompt, update in zip(prompts, last_updates(engine, engine.submit(requests)), strict=True):
        assert update.finish_reason == "length", update.error_message
        assert update.logits.shape == (len(prompt) + DECODE_STEPS, engine.info.vocab_size)
        runs.append(Run(len(prompt), prompt + update.token_ids[:-1], np.array(update.logits)))
    return runs


def _fix_dynamic_ntk(reference, prompt_length):
    """Left alone, transformers would stretch RoPE for the whole text; the engine does so for the prompt."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rotary = reference.model.rotary_emb
    rotary.inv_freq, _ = ROPE_INIT_FUNCTIONS["dynamic"](reference.config, seq_len=prompt_length)
    rotary.rope_type = "default"


@torch.inference_mode()
def divergences(reference, runs):
    """KL(reference || engine) of each row, for each run."""
    if reference.config.rope_parameters.get("rope_type") == "dynamic":
        if len(runs) > 1:
            return [divergences(reference, [run])[0] for run in runs]
        _fix_dynamic_ntk(reference, runs[0].prompt_length)
    # Attention is causal, so padding on the right changes nothing before it.
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(run.tokens) for run in runs], batch_first=True)
    result = []
    for run, logits in zip(runs, reference(tokens, use_cache=False).logits, strict=True):
        expected = logits[: len(run.tokens)].double().log_softmax(-1)
        found = torch.from_numpy(run.logits).double().log_softmax(-1)
        result.append((expected.exp() * (expected - found)).sum(-1))
    return result


def assert_match(reference, runs, limit):
    """Each run meets the limit by itself, and so do its decode steps, which a long prompt would outweigh."""
    for number, (run, rows) in enumerate(zip(runs, divergences(reference, runs), strict=True)):
        where = f"sequence {number} of {len(runs)}, prompt of {run.prompt_length}"
        assert rows.mean() < limit, f"{where}: mean KL {rows.mean():.2e}, worst at row {rows.argmax()}"
        decoded = rows[run.prompt_length :]
        assert decoded.mean() < limit, f"{where}: mean KL {decoded.mean():.2e} while decoding"
        assert rows.max() < WORST_ROW_FACTOR * limit, f"{where}: KL {rows.max():.2e} at row {rows.argmax()}"

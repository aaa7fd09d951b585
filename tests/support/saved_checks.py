"""Holds a folder to the model of saved_models.py that it was saved from."""

import torch

from support.matching import assert_match, divergences, generate, kl_limit, open_engine, random_prompts
from support.saved_models import AWKWARD


def run(engine):
    return generate(engine, random_prompts([50, 110], AWKWARD["vocab_size"]))


def check(model, folder, device, **settings):
    with open_engine(folder, device, **settings) as engine:
        assert_match(model, run(engine), kl_limit(engine, device))
        return engine.info


def assert_differs(model, folder, **settings):
    with open_engine(folder, **settings) as engine:
        assert torch.cat(divergences(model, run(engine))).mean() > 3 * kl_limit(engine, "cpu")

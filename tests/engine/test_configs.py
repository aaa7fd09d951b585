import copy
import dataclasses
import pickle

import numpy as np
import pytest

from tailrace import GenerationConfig, InvalidArgumentError, PytorchEngineConfig, TurbomindEngineConfig
from tailrace._generation_config import samples


@pytest.mark.parametrize(
    ("kind", "field", "value", "fix"),
    [
        (GenerationConfig, "temperature", 2.5, "from 0 to 2"),
        (GenerationConfig, "temperature", float("nan"), "from 0 to 2"),
        (GenerationConfig, "temperature", 10**400, "from 0 to 2"),
        (GenerationConfig, "top_p", "0.5", "from 0 to 1"),
        (GenerationConfig, "top_k", -1, "integer from 0"),
        (GenerationConfig, "max_new_tokens", 1.5, "integer"),
        (GenerationConfig, "max_new_tokens", True, "integer"),
        (GenerationConfig, "repetition_penalty", 0, "above 0"),
        (GenerationConfig, "stop_words", "end", "a list"),
        (GenerationConfig, "stop_words", [""], "not empty"),
        (GenerationConfig, "bad_token_ids", [-1], "integer from 0"),
        (GenerationConfig, "logit_bias", {1: 101}, "-100 to 100"),
        (GenerationConfig, "logprobs", 1025, "to 1024"),
        (GenerationConfig, "output_logits", True, "'generation', 'all'"),
        (GenerationConfig, "ignore_eos", "false", "True or False"),
        (GenerationConfig, "response_format", "json_object", "a dict"),
        (GenerationConfig, "n", 0, "from 1 to 1024"),
        (TurbomindEngineConfig, "cache_max_entry_count", 1.0, "below 1"),
        (TurbomindEngineConfig, "cache_max_entry_count", 2.5, "whole number"),
        (TurbomindEngineConfig, "session_len", 0, "from 1"),
        (TurbomindEngineConfig, "tp", 0, "from 1"),
        (TurbomindEngineConfig, "dtype", "fp16", "'float16'"),
        (TurbomindEngineConfig, "hf_overrides", {"a": {1}}, "JSON"),
        (TurbomindEngineConfig, "devices", [], "one for each rank"),
        (TurbomindEngineConfig, "quant_policy", 16, "8 or 4 for a KV cache"),
        (PytorchEngineConfig, "adapters", ["b"], "each adapter's name to its folder"),
        (PytorchEngineConfig, "device_type", "ascend", "'cuda', 'cpu'"),
    ],
)
def test_a_bad_value_is_named_with_its_fix(kind, field, value, fix):
    with pytest.raises(InvalidArgumentError, match=f"{kind.__name__}.{field} is .*; set it to .*{fix}"):
        kind(**{field: value})


@pytest.mark.parametrize("kind", [GenerationConfig, TurbomindEngineConfig, PytorchEngineConfig])
def test_every_default_passes_its_own_rule(kind):
    for field in dataclasses.fields(kind):
        assert "ignored" in field.metadata or field.metadata["rule"].holds(field.default), field.name


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, False),
        ({"repetition_penalty": 1.1, "top_p": 1.0, "random_seed": 1}, False),
        ({"temperature": 0.8}, True),
        ({"top_k": 50}, True),
        ({"top_k": np.int64(40), "top_p": np.float32(0.8)}, True),
        ({"min_p": 0.1}, True),
        ({"do_sample": True}, True),
        ({"do_sample": False, "temperature": 1.0}, False),
        ({"do_sample": True, "temperature": 0}, False),
        ({"temperature": 1.0, "top_k": 1}, False),
    ],
)
def test_sampling_follows_what_the_caller_set(fields, expected):
    built, changed = GenerationConfig(**fields), GenerationConfig()
    vars(changed).update(fields)
    copies = [copy.deepcopy(built), pickle.loads(pickle.dumps(built)), GenerationConfig(**dataclasses.asdict(built))]
    for config in (built, changed, dataclasses.replace(built), *copies):
        assert samples(config) == expected

"""How one request generates."""

import dataclasses
from typing import Any, Literal

from tailrace._options import (
    BOOLEAN,
    TOKEN_ID,
    WORDS,
    Options,
    Rule,
    instance,
    integer,
    is_number,
    list_of,
    number,
    one_of,
    option,
    optional,
    unsupported,
)
from tailrace._runtime.repetition import WINDOW
from tailrace.text.grammar import Grammar
from tailrace.text.reasoning import Reasoning

MAX_LOGPROBS = 1024
MAX_REPLIES = 1024


# Defaults have types of their own, so that a caller's equal value is told from them, even in a copy.
class _DefaultInt(int):
    pass


class _DefaultFloat(float):
    pass


_POSITIVE = Rule(lambda value: is_number(value) and value > 1e-30, "a finite number above 0, where 1 is no penalty")
_BIAS = number(-100, 100)
_BIASES = Rule(
    lambda value: isinstance(value, dict) and all(map(TOKEN_ID.holds, value)) and all(map(_BIAS.holds, value.values())),
    f"a dict from token id to {_BIAS.expected}",
)
_SOME_IDS = Rule(lambda value: list_of(TOKEN_ID).holds(value) and len(value) > 0, "a list of at least one token id")
_ROWS = one_of("generation", "all")


@dataclasses.dataclass(kw_only=True)
class GenerationConfig(Options):
    """Sampling, stopping and what to return. docs/python.md describes each field."""

    max_new_tokens: int | None = option(512, optional(integer(0)))
    min_new_tokens: int | None = option(None, integer(0))
    do_sample: bool | None = option(None, BOOLEAN)
    temperature: float = option(_DefaultFloat(0.8), number(0, 2))
    top_k: int = option(_DefaultInt(50), integer(0))
    top_p: float = option(1.0, number(0, 1))
    min_p: float = option(0.0, number(0, 1))
    random_seed: int | None = option(None, integer(-(2**63), 2**64 - 1))
    repetition_penalty: float = option(1.0, _POSITIVE)
    presence_penalty: float = option(0.0, number(-2, 2))
    frequency_penalty: float = option(0.0, number(-2, 2))
    logit_bias: dict[int, float] | None = option(None, _BIASES)
    ignore_eos: bool = option(False, BOOLEAN)
    stop_words: list[str] | None = option(None, WORDS)
    stop_token_ids: list[int] | None = option(None, list_of(TOKEN_ID))
    bad_words: list[str] | None = option(None, WORDS)
    bad_token_ids: list[int] | None = option(None, list_of(TOKEN_ID))
    allowed_token_ids: list[int] | None = option(None, _SOME_IDS)
    include_stop_str_in_output: bool = option(False, BOOLEAN)
    skip_special_tokens: bool = option(True, BOOLEAN)
    spaces_between_special_tokens: bool = option(True, BOOLEAN)
    logprobs: int | None = option(None, integer(0, MAX_LOGPROBS))
    output_logits: Literal["generation", "all"] | None = option(None, _ROWS)
    output_last_hidden_state: Literal["generation", "all"] | None = option(None, _ROWS)
    response_format: dict[str, Any] | None = option(None, instance(dict, "a dict with a 'type'"))
    n: int = option(1, integer(1, MAX_REPLIES))
    return_ppl: bool = option(False, BOOLEAN)
    repetition_ngram_size: int = option(0, integer(0, WINDOW))
    repetition_ngram_threshold: int = option(0, integer(0, WINDOW))
    logits_processors: list[Any] | None = option(None, list_of(Rule(callable, "a function of input_ids and logits")))
    return_routed_experts: bool = option(False, BOOLEAN)

    with_cache: bool = unsupported(False, "cache migration")
    preserve_cache: bool = unsupported(False, "cache migration")
    migration_request: Any = unsupported(None, "cache migration")


@dataclasses.dataclass(kw_only=True)
class EngineGenerationConfig(GenerationConfig):
    """LMDeploy 0.5's config, whose stop and bad words are token ids."""

    stop_words: list[Any] | None = option(None, list_of(TOKEN_ID))
    bad_words: list[Any] | None = option(None, list_of(TOKEN_ID))


@dataclasses.dataclass(kw_only=True)
class ParsedGenerationConfig(GenerationConfig):
    """For a reply that a ReplyParser will read."""

    kept_ids: frozenset[int] = frozenset()  # Special tokens that the parser must see.
    stand_ins: dict[int, str] | None = None  # For those that it must tell from their spellings.
    reasoning: Reasoning | None = None  # Stop strings do not apply to it.
    grammar: Grammar | None = None  # Takes the place of `response_format`.


def samples(config: GenerationConfig) -> bool:
    if config.temperature == 0 or config.top_k == 1 or config.top_p == 0:
        return False
    if config.do_sample is not None:
        return config.do_sample
    set_top_k = not isinstance(config.top_k, _DefaultInt) and config.top_k > 1
    return set_top_k or not isinstance(config.temperature, _DefaultFloat) or config.top_p < 1 or config.min_p > 0

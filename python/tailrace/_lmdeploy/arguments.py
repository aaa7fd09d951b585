"""`lmdeploy.cli.utils`: the flags that LMDeploy's benchmarks add to their own parsers."""

import argparse
from typing import Any

from tailrace._log import LEVELS
from tailrace.cli import model_flags

__all__ = ["ArgumentHelper", "DefaultsAndTypesHelpFormatter", "get_speculative_config"]

DefaultsAndTypesHelpFormatter = argparse.ArgumentDefaultsHelpFormatter
get_speculative_config = model_flags.speculative_config
_NO_EFFECT = "tunes LMDeploy's internals, and has no effect here"


class _Flag:
    """Calling it adds the flag to a parser or a group."""

    def __init__(self, *names: str, **settings: Any) -> None:
        self._names, self._settings = names, settings

    def __call__(self, parser: "argparse._ActionsContainer", default: Any = ..., **changes: Any) -> argparse.Action:
        changes |= {} if default is ... else {"default": default}
        return parser.add_argument(*self._names, **self._settings | changes)


def _engine_flag(name: str, default: Any = None) -> _Flag:
    settings = model_flags.ENGINE_FLAGS.get(name) or model_flags.OTHER_ENGINE_FLAGS[name] | {"help": _NO_EFFECT}
    return _Flag(name, default=default, **settings)


class ArgumentHelper:
    """The defaults are LMDeploy's, so that one command line measures the same work on both engines."""

    async_ = _engine_flag("--async", 1)
    cache_block_seq_len = _engine_flag("--cache-block-seq-len", 64)
    cache_max_entry_count = _engine_flag("--cache-max-entry-count", 0.8)
    communicator = _engine_flag("--communicator", "nccl")
    dtype = _engine_flag("--dtype", "auto")
    eager_mode = _engine_flag("--eager-mode", False)
    max_batch_size = _engine_flag("--max-batch-size")
    max_prefill_iters = _engine_flag("--max-prefill-iters", 1)
    model_format = _engine_flag("--model-format")
    num_tokens_per_iter = _engine_flag("--num-tokens-per-iter", 0)
    quant_policy = _engine_flag("--quant-policy", 0)
    session_len = _engine_flag("--session-len")
    tp = _engine_flag("--tp", 1)

    backend = _Flag("--backend", choices=("turbomind", "pytorch"), default="turbomind", help="both are one engine")
    device = _Flag("--device", choices=("cuda", "cpu"), default="cuda", help="PytorchEngineConfig's device_type")
    enable_prefix_caching = _Flag("--enable-prefix-caching", action="store_true", help="reuse cached prefixes")
    enable_return_routed_experts = _Flag("--enable-return-routed-experts", action="store_true")
    log_level = _Flag("--log-level", type=str.upper, choices=LEVELS, default="WARNING", help="the least to log")
    temperature = _Flag("-temp", "--temperature", type=float, default=0.8, help="for sampling")
    top_k = _Flag("--top-k", type=int, default=1, help="for sampling")
    top_p = _Flag("--top-p", type=float, default=0.8, help="for sampling")
    trust_remote_code = _Flag("--trust-remote-code", action="store_true", help="Tailrace runs no checkpoint's code")

    @staticmethod
    def add_spec_group(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
        group = parser.add_argument_group("speculative decoding")
        for flag, settings in model_flags.SPECULATIVE_FLAGS.items():
            group.add_argument(flag, **settings)
        return group

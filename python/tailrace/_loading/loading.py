"""Starts the engine on a folder, reading the tokenizer meanwhile."""

import contextlib
import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn, TypeVar

from tailrace import _core
from tailrace._engine_config import EngineConfig, PytorchEngineConfig, SpeculativeConfig, TurbomindEngineConfig
from tailrace._loading.hub import adapter_folders, drafter_folder
from tailrace._loading.libraries import library_folders
from tailrace._loading.progress import LoadMonitor
from tailrace._log import logger, notice, tell
from tailrace._options import ignored_options
from tailrace.text.vocabulary import Vocabulary, load_vocabulary

_Engine = TypeVar("_Engine", _core.Engine, _core.PoolingEngine)


def load(
    folder: Path, config: EngineConfig, speculation: SpeculativeConfig | None = None
) -> tuple[_core.Engine, Vocabulary]:
    options = _options_with_notice(config, speculation)
    if options.dflash_block_size and options.num_speculative_tokens:
        notice("dflash_block_size sets the number of drafts, so num_speculative_tokens has no effect")
    if options.node_rank > 0:
        _follow(folder, options)
    engine, vocabulary = _open(folder, options, functools.partial(_core.Engine, str(folder), options))
    # Look-up is the default, so only a drafter is news.
    (notice if options.speculative_model and engine.info.speculation else logger.info)(_speculation(engine.info))
    return engine, vocabulary


def load_pooling(
    folder: Path, recipe: _core.PoolingRecipe, config: EngineConfig, speculation: SpeculativeConfig | None
) -> tuple[_core.PoolingEngine, Vocabulary]:
    options = _options_with_notice(config, speculation)
    return _open(folder, options, functools.partial(_core.PoolingEngine, str(folder), options, recipe))


def _options_with_notice(config: EngineConfig, speculation: SpeculativeConfig | None) -> _core.EngineOptions:
    options = engine_options(config, speculation)
    if changed := ignored_options(config):
        notice(f"these options tune LMDeploy's internals and have no effect here: {', '.join(changed)}")
    return options


def _open(
    folder: Path, options: _core.EngineOptions, start: Callable[[Callable[[int, int], None]], _Engine]
) -> tuple[_Engine, Vocabulary]:
    with ThreadPoolExecutor(1, "tailrace-tokenizer") as pool, _monitor(options) as monitor:
        vocabulary = pool.submit(load_vocabulary, folder)

        def report(done: int, total: int) -> None:
            if vocabulary.done():
                vocabulary.result()  # A broken tokenizer ends a long load early.
            monitor.update(done, total)

        engine = start(report)
    if error := vocabulary.exception():
        engine.close()
        raise error
    tell(engine.info.notices, engine.info.warnings)
    return engine, vocabulary.result()


def _speculation(info: _core.EngineInfo) -> str:
    drafts = f"{info.speculation}, with up to {info.max_drafts} draft{'s' * (info.max_drafts != 1)} a step"
    return f"speculation: {drafts if info.speculation else 'none'}; all weights take {info.weight_bytes / 1e9:.2f} GB"


def _follow(folder: Path, options: _core.EngineOptions) -> NoReturn:
    """Every node may run the same script, whose rest is for node 0 alone."""
    with _monitor(options) as monitor:

        def announce(notices: list[str], warnings: list[str]) -> None:
            monitor.close()
            tell([*notices, f"node {options.node_rank} is ready, and follows node 0 until that closes"], warnings)

        _core.follow(str(folder), options, monitor.update, announce)
    notice("node 0 has closed")
    raise SystemExit(0)


def _monitor(options: _core.EngineOptions) -> "contextlib.closing[LoadMonitor]":
    return contextlib.closing(LoadMonitor(f"waiting for the other nodes, which meet at {options.dist_init_addr}"))


def engine_options(
    config: EngineConfig, speculation: SpeculativeConfig | None = None, *, weights: bool = True
) -> _core.EngineOptions:
    """Without `weights`, those of a drafter on the Hub are not fetched."""
    options = _core.EngineOptions()
    asks_for_cpu = isinstance(config, PytorchEngineConfig) and config.device_type == "cpu"
    if asks_for_cpu and config.device == "cuda":
        raise _core.InvalidArgumentError("device is 'cuda' but device_type is 'cpu'; remove one of them")
    options.device = "cpu" if asks_for_cpu else config.device
    options.tp, options.ep = int(config.tp), int(config.ep)
    options.devices = [int(index) for index in config.devices or []]
    options.num_threads = int(config.num_threads or 0)
    options.dtype = config.dtype
    options.model_format = "hf" if config.model_format == "llama" else config.model_format or ""
    options.config_overrides = json.dumps(config.hf_overrides) if config.hf_overrides else ""
    options.rope_scaling_factor = float(config.rope_scaling_factor)
    options.session_len = int(config.session_len or 0)
    options.max_batch_size = int(config.max_batch_size or 0)
    options.max_prefill_token_num = int(config.max_prefill_token_num)
    options.cache_max_entry_count = float(config.cache_max_entry_count)
    options.enable_prefix_caching = bool(config.enable_prefix_caching)
    options.host_cache_gb = float(config.host_cache_gb)
    options.language_model_only = bool(config.language_model_only)
    options.quant_policy = int(config.quant_policy)
    options.activations = config.activations
    options.batch_invariant = bool(config.batch_invariant)
    options.enable_return_routed_experts = bool(config.enable_return_routed_experts)
    options.head_shortlist = bool(config.head_shortlist)
    options.adapters = adapter_folders(config.adapters, config.download_dir)
    options.library_folders = library_folders()
    if isinstance(config, TurbomindEngineConfig):
        options.nnodes, options.node_rank = int(config.nnodes), int(config.node_rank)
        options.dist_init_addr = config.dist_init_addr or ""
    if speculation:
        options.speculative_method = speculation.method
        options.num_speculative_tokens = int(speculation.num_speculative_tokens or 0)
        options.dflash_block_size = int(speculation.dflash_block_size or 0)
        options.speculative_model = str(drafter_folder(speculation, config.download_dir, weights=weights) or "")
    return options

"""Starts the engine on a folder, reading the tokenizer meanwhile."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tailrace import _core
from tailrace._engine_config import EngineConfig, PytorchEngineConfig
from tailrace._libraries import library_folders
from tailrace._log import logger, notice
from tailrace._options import insides_changed
from tailrace._progress import LoadProgress
from tailrace.text.vocabulary import Vocabulary, load_vocabulary


def load(folder: Path, config: EngineConfig) -> tuple[_core.Engine, Vocabulary]:
    options = _engine_options(config)
    if changed := insides_changed(config):
        notice(f"these options tune LMDeploy's insides and have no effect here: {', '.join(changed)}")
    with ThreadPoolExecutor(1, "tailrace-tokenizer") as pool, contextlib.closing(LoadProgress()) as progress:
        vocabulary = pool.submit(load_vocabulary, folder)

        def report(done: int, total: int) -> None:
            if vocabulary.done():
                vocabulary.result()  # A broken tokenizer ends a long load early.
            progress.update(done, total)

        engine = _core.Engine(str(folder), options, report)
    if error := vocabulary.exception():
        engine.close()
        raise error
    info = engine.info
    for warning in info.warnings:
        logger.warning("%s", warning)
    for line in info.notices:
        notice(line)
    return engine, vocabulary.result()


def _engine_options(config: EngineConfig) -> _core.EngineOptions:
    options = _core.EngineOptions()
    asks_for_cpu = isinstance(config, PytorchEngineConfig) and config.device_type == "cpu"
    if asks_for_cpu and config.device == "cuda":
        raise _core.InvalidArgumentError("device is 'cuda' but device_type is 'cpu'; remove one of them")
    options.device = "cpu" if asks_for_cpu else config.device
    options.tp = int(config.tp)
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
    options.language_model_only = bool(config.language_model_only)
    options.library_folders = library_folders()
    return options

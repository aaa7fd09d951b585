"""The flags that say which model to load, and how."""

import argparse
import dataclasses
import json
import os
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._engine_config import (
    ACTIVATIONS,
    DEVICES,
    DTYPES,
    MAX_DRAFTS,
    SPECULATIVE_METHODS,
    TASKS,
    PytorchEngineConfig,
    QuantPolicy,
    SpeculativeConfig,
    TurbomindEngineConfig,
    VisionConfig,
)
from tailrace._log import LEVELS, notice
from tailrace._pipeline import Pipeline
from tailrace.text.template_config import ChatTemplateConfig
from tailrace.text.templates import MODELS


def indices(text: str) -> list[int]:
    return [int(index) for index in text.split(",")]


def policy(text: str) -> int:
    return QuantPolicy.__members__.get(text.upper().removesuffix("_E4M3")) or (0 if text == "none" else int(text))


# Each sets the engine config's field of the same name.
ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "--device": {"choices": DEVICES, "help": "default: auto, which is CUDA if a GPU is visible"},
    "--devices": {"type": indices, "metavar": "INDEX", "help": "each rank's GPU; ranks may share one"},
    "--tp": {"type": int, "help": "the most devices to use"},
    "--ep": {"type": int, "help": "as --tp, but each device holds whole experts"},
    "--nnodes": {"type": int, "help": "the machines that share the model; --tp then counts the ranks of all"},
    "--node-rank": {"type": int, "help": "this machine's number; node 0 alone takes requests"},
    "--dist-init-addr": {"metavar": "HOST:PORT", "help": "where node 0 waits for the others"},
    "--threads": {"type": int, "dest": "num_threads", "help": "CPU threads; default: the physical cores allowed"},
    "--dtype": {"choices": DTYPES, "help": "default: auto, which is the checkpoint's own"},
    "--model-format": {"help": "hf, awq, gptq, fp8, nvfp4 and so on; only checked against the tensors"},
    "--task": {"choices": TASKS, "help": "what the model is for; default: auto, which is what its files say"},
    "--session-len": {"type": int, "help": "the most tokens in a prompt and its reply"},
    "--max-batch-size": {"type": int, "help": "the most requests to run at once"},
    "--max-prefill-token-num": {"type": int, "help": "the most prompt tokens in one step"},
    "--cache-max-entry-count": {"type": float, "help": "the KV cache's share of the free memory; default: 0.8"},
    "--enable-prefix-caching": {"action": argparse.BooleanOptionalAction, "help": "on unless switched off"},
    "--host-cache-gb": {"type": float, "help": "host memory for prefixes that leave the KV cache; default: 0"},
    "--rope-scaling-factor": {"type": float, "help": "dynamic NTK scaling, for prompts past the trained length"},
    "--hf-overrides": {"type": json.loads, "metavar": "JSON", "help": "values that replace those of config.json"},
    "--language-model-only": {"action": "store_true", "help": "leave a vision model's tower unloaded"},
    "--quant-policy": {"type": policy, "help": "8 or 4: the bits of a value in the KV cache; default: 0, which is 16"},
    "--activations": {
        "choices": ACTIVATIONS,
        "help": "fp8: faster prompts, at some accuracy, on GPUs that have FP8; auto: only if the checkpoint says so",
    },
    "--batch-invariant": {"action": "store_true", "help": "a request's logits never depend on other requests"},
    "--logprobs-mode": {"metavar": "MODE", "help": "processed_logprobs: after penalties, temperature and filters"},
    "--enable-return-routed-experts": {"action": "store_true", "help": "requests may ask which experts tokens took"},
    "--disable-head-shortlist": {
        "action": "store_false",
        "dest": "head_shortlist",
        "help": "compute every logit of a quantised model, and keep no 4-bit copy of its head",
    },
    "--adapters": {"nargs": "*", "metavar": "NAME=PATH", "help": "LoRA adapters; a lone PATH is named default"},
    "--revision": {"help": "the Hub branch, tag or commit"},
    "--download-dir": {"help": "where downloads are kept"},
}
# LMDeploy's other flags are parsed too, so that the config can accept or refuse each by name.
OTHER_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "--async": {"type": int, "dest": "async_"},
    "--cudagraph-capture-batch-sizes": {"type": int, "nargs": "+"},
    "--dllm-confidence-threshold": {"type": float},
    "--disable-vision-encoder": {"action": "store_true", "dest": "language_model_only"},
    **{
        flag: {}
        for flag in (
            "--model-name",
            "--communicator",
            "--distributed-executor-backend",
            "--dllm-unmasking-strategy",
            "--migration-backend",
            "--role",
        )
    },
    **{flag: {"action": "store_true"} for flag in ("--eager-mode", "--enable-eplb", "--enable-microbatch")},
    **{
        flag: {"type": int}
        for flag in (
            "--cache-block-seq-len",
            "--cp",
            "--dp",
            "--kernel-block-size",
            "--max-prefill-iters",
            "--num-tokens-per-iter",
            "--dllm-denoising-steps",
            "--dllm-block-length",
            "--prefix-cache-state-budget",
            "--prefix-cache-decode-state-interval",
        )
    },
}
# In the order of SpeculativeConfig's fields.
SPECULATIVE_FLAGS: dict[str, dict[str, Any]] = {
    "--speculative-algorithm": {
        "metavar": "METHOD",
        "help": f"{', '.join(SPECULATIVE_METHODS)}; default: lookup, with the model's own MTP head if it has one",
    },
    "--speculative-draft-model": {"metavar": "DRAFTER", "help": "a drafter's folder, or a Hub id"},
    "--speculative-num-draft-tokens": {
        "type": int,
        "metavar": "N",
        "help": f"the most drafts in a step, up to {MAX_DRAFTS}; default: chosen",
    },
    "--speculative-dflash-block-size": {"type": int, "metavar": "N", "help": "for dflash and dspark; default: its own"},
}


def add_arguments(parser: argparse.ArgumentParser, *, needs_model: bool = True) -> None:
    count: dict[str, Any] = {} if needs_model else {"nargs": "?"}
    parser.add_argument("model_path", metavar="MODEL", help="a checkpoint's folder, or a Hub id", **count)
    parser.add_argument("--chat-template", help="a template's name, or a Jinja or JSON file, or the text of one")
    parser.add_argument("--meta-instruction", help="the system message")
    parser.add_argument("--cap", help="chat, or completion to leave the text bare")
    parser.add_argument("--log-level", type=str.upper, choices=LEVELS, default="WARNING", metavar="LEVEL")
    parser.add_argument("--max-log-len", type=int, help="the most characters of a prompt to log at level INFO")
    parser.add_argument("--vision-max-batch-size", type=int, default=1, help=argparse.SUPPRESS)
    parser.add_argument("--backend", choices=("turbomind", "pytorch"), help="both name the same engine")
    parser.add_argument("--trust-remote-code", action="store_true", help="accepted; no checkpoint's code is ever run")
    for flag, settings in ENGINE_FLAGS.items():
        parser.add_argument(flag, default=None, **settings)
    for flag, settings in OTHER_ENGINE_FLAGS.items():
        parser.add_argument(flag, default=None, help=argparse.SUPPRESS, **settings)
    for flag, settings in SPECULATIVE_FLAGS.items():
        parser.add_argument(flag, **settings)


def _named_adapters(words: list[str]) -> dict[str, str]:
    if len(words) == 1 and ("=" not in words[0] or os.path.lexists(words[0])):
        return {"default": words[0]}
    adapters: dict[str, str] = {}
    for word in words:
        name, _, place = (part.strip() for part in word.partition("="))
        if not name or not place:
            raise InvalidArgumentError(f"--adapters has {word!r}; give one PATH alone, or each adapter as NAME=PATH")
        if name in adapters:
            raise InvalidArgumentError(f"--adapters names {name!r} twice; give each adapter a name of its own")
        adapters[name] = place
    return adapters


def engine_config(arguments: argparse.Namespace) -> TurbomindEngineConfig:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    if "adapters" in given:
        given["adapters"] = _named_adapters(given["adapters"])
    turbomind, pytorch = (
        {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}
        for kind in (TurbomindEngineConfig, PytorchEngineConfig)
    )
    # One command line may mix the two configs' flags. Those that only the second has never reach our engine.
    PytorchEngineConfig(**pytorch)
    if ignored := [name for name in pytorch if name not in turbomind]:
        notice(f"these options tune LMDeploy's PyTorch engine and have no effect here: {', '.join(ignored)}")
    return TurbomindEngineConfig(**turbomind)


def speculative_config(arguments: argparse.Namespace) -> SpeculativeConfig | None:
    values = {flag: getattr(arguments, flag[2:].replace("-", "_")) for flag in SPECULATIVE_FLAGS}
    if arguments.speculative_algorithm is not None:
        return SpeculativeConfig(*values.values())
    if given := [flag for flag, value in values.items() if value is not None]:
        raise InvalidArgumentError(
            f"{given[0]} needs a method; add --speculative-algorithm with one of {', '.join(SPECULATIVE_METHODS)}"
        )
    return None


def open_pipeline(arguments: argparse.Namespace, config: TurbomindEngineConfig | None = None) -> Pipeline:
    return Pipeline(
        arguments.model_path,
        config or engine_config(arguments),
        template_config(arguments),
        arguments.log_level,
        arguments.max_log_len,
        speculative_config=speculative_config(arguments),
        vision_config=VisionConfig(arguments.vision_max_batch_size),
    )


def template_config(arguments: argparse.Namespace) -> ChatTemplateConfig | None:
    choice = arguments.chat_template
    changes = {"meta_instruction": arguments.meta_instruction, "capability": arguments.cap}
    changes = {name: value for name, value in changes.items() if value is not None}
    if choice is None:
        name = arguments.model_name if arguments.model_name in MODELS else ""
        return ChatTemplateConfig(name, **changes) if changes else None
    if choice in MODELS:
        return ChatTemplateConfig(choice, **changes)
    if "{" not in choice and not os.path.lexists(os.path.expanduser(choice)):
        raise InvalidArgumentError(
            f"--chat-template {choice} is neither a file nor one of {', '.join(sorted(MODELS.module_dict))}; leave it "
            "out to use the model's own"
        )
    return dataclasses.replace(ChatTemplateConfig.from_json(choice), **changes)

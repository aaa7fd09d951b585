"""How a model is loaded. LMDeploy has a config for each of its two engines; both describe our one."""

import dataclasses
import enum
import json
import os
from typing import Any, Literal

from tailrace._core import InvalidArgumentError
from tailrace._options import (
    BOOLEAN,
    INT32_MAX,
    TEXT,
    Options,
    Rule,
    ignored,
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

ACTIVATIONS = ("auto", "fp8", "16bit")
DEVICES = ("auto", "cuda", "cpu")
DTYPES = ("auto", "float16", "bfloat16")
TASKS = ("auto", "generate", "embed", "rerank")
DRAFTERS = ("eagle", "eagle3", "dflash", "dspark")
_WITHOUT_DRAFTER = ("lookup", "none", "qwen3_5_mtp", "deepseek_mtp")
SPECULATIVE_METHODS = (*_WITHOUT_DRAFTER, *DRAFTERS)
MAX_DRAFTS = 15


def _is_json_object(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return isinstance(value, dict)


_CACHE_SIZE = Rule(
    lambda value: is_number(value) and (0 < value < 1 or (1 < value <= INT32_MAX and value == int(value))),
    "a share of the free memory, above 0 and below 1, or a whole number of 64-token pages from 2 up",
)
_CACHE_BITS = Rule(
    lambda value: integer(0).holds(value) and value in (0, 4, 8), "8 or 4 for a KV cache of so many bits, or 0 for 16"
)
_GPUS = Rule(
    lambda value: list_of(integer(0)).holds(value) and len(value) > 0, "a list of GPUs' indices, one for each rank"
)
_LOGPROBS_MODE = Rule(
    one_of("raw_logprobs", "processed_logprobs").holds,
    "'raw_logprobs' or 'processed_logprobs', and for logits use output_logits",
)
_ADAPTERS = Rule(
    lambda value: (
        isinstance(value, dict)
        and all(isinstance(name, str) and name and isinstance(at, (str, os.PathLike)) for name, at in value.items())
    ),
    "a dict from each adapter's name to its folder or Hub id",
)
# The engine refuses any other name, and says what LMDeploy's other MTP methods would need.
_METHOD = Rule(lambda value: isinstance(value, str) and value != "", one_of(*SPECULATIVE_METHODS).expected)
_RANKS = "way to share a model among devices other than tp and ep"
_DIFFUSION = "diffusion models"
_SPLIT_SERVING = "split of prefill and decode among servers"


class QuantPolicy(enum.IntEnum):
    NONE = 0
    INT4 = 4
    INT8 = 8
    FP8 = 16
    FP8_E5M2 = 17
    TURBO_QUANT = 42


@dataclasses.dataclass(kw_only=True)
class EngineConfig(Options):
    device: Literal["auto", "cuda", "cpu"] = option("auto", one_of(*DEVICES))
    devices: list[int] | None = option(None, _GPUS)
    tp: int = option(1, integer(1))
    ep: int = option(1, integer(1))
    num_threads: int | None = option(None, integer(1, 1024))
    dtype: Literal["auto", "float16", "bfloat16"] = option("auto", one_of(*DTYPES))
    model_format: str | None = option(None, TEXT)
    task: Literal["auto", "generate", "embed", "rerank"] = option("auto", one_of(*TASKS))
    session_len: int | None = option(None, integer(1))
    max_batch_size: int | None = option(None, integer(1))
    max_prefill_token_num: int = option(8192, integer(1))
    cache_max_entry_count: float = option(0.8, _CACHE_SIZE)
    enable_prefix_caching: bool = option(True, BOOLEAN)
    host_cache_gb: float = option(0.0, number(0))
    rope_scaling_factor: float = option(0.0, number(0))
    hf_overrides: dict[str, Any] | None = option(None, Rule(_is_json_object, "a dict of JSON values"))
    language_model_only: bool = option(False, BOOLEAN)
    quant_policy: int = option(0, _CACHE_BITS)
    activations: Literal["auto", "fp8", "16bit"] = option("auto", one_of(*ACTIVATIONS))
    batch_invariant: bool = option(False, BOOLEAN)
    logprobs_mode: str | None = option(None, _LOGPROBS_MODE)
    enable_return_routed_experts: bool = option(False, BOOLEAN)
    head_shortlist: bool = option(True, BOOLEAN)
    adapters: dict[str, str | os.PathLike[str]] | None = option(None, _ADAPTERS)
    download_dir: str | os.PathLike[str] | None = option(None, instance((str, os.PathLike), "a folder's path"))
    revision: str | None = option(None, TEXT)
    model_name: str | None = option(None, TEXT)

    dp: int = unsupported(1, "replicas within one pipeline; `serve api_server --dp N` starts them")
    attn_tp_size: int | None = unsupported(None, _RANKS, 1)
    mlp_tp_size: int | None = unsupported(None, _RANKS, 1)
    empty_init: bool = unsupported(False, "way to load weights later")
    enable_metrics: bool = ignored(True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tp == 1:  # As in LMDeploy, ep alone asks for that many devices.
            self.tp = self.ep


@dataclasses.dataclass(kw_only=True)
class TurbomindEngineConfig(EngineConfig):
    """The device, memory and limits of a pipeline. docs/python.md describes each field."""

    nnodes: int = option(1, integer(1))
    node_rank: int = option(0, integer(0))
    dist_init_addr: str | None = option(None, TEXT)

    cp: int = unsupported(1, _RANKS)
    device_num: int | None = unsupported(None, _RANKS, 1)
    attn_cp_size: int | None = unsupported(None, _RANKS, 1)
    attn_dp_size: int | None = unsupported(None, _RANKS, 1)
    mlp_dp_size: int | None = unsupported(None, _RANKS, 1)
    outer_dp_size: int | None = unsupported(None, _RANKS, 1)

    cache_block_seq_len: int = ignored(64)
    cache_chunk_size: int = ignored(-1)
    cache_checkpoint_interval: int = ignored(4096)
    cache_prompt: str = ignored("auto")
    cache_prompt_boundary_skip: int = ignored(1)
    cache_generation: str = ignored("auto")
    use_logn_attn: bool = ignored(False)
    num_tokens_per_iter: int = ignored(0)
    max_prefill_iters: int = ignored(1)
    async_: int = ignored(1)
    communicator: str = ignored("nccl")


@dataclasses.dataclass(kw_only=True)
class PytorchEngineConfig(EngineConfig):
    """The same engine as TurbomindEngineConfig, under the other config's field names."""

    device_type: str = option("cuda", one_of("cuda", "cpu"))

    dp_rank: int = unsupported(0, _RANKS)
    moe_tp_size: int | None = unsupported(None, _RANKS, 1)
    custom_module_map: Any = unsupported(None, "way to run a model's own code")
    role: Any = unsupported("Hybrid", _SPLIT_SERVING)
    migration_backend: Any = unsupported("DLSlime", _SPLIT_SERVING)
    dllm_block_length: int | None = unsupported(None, _DIFFUSION)
    dllm_denoising_steps: int | None = unsupported(None, _DIFFUSION)
    dllm_unmasking_strategy: str = unsupported("low_confidence_dynamic", _DIFFUSION)
    dllm_confidence_threshold: float = unsupported(0.85, _DIFFUSION)

    block_size: int = ignored(64)
    kernel_block_size: int = ignored(-1)
    num_cpu_blocks: int = ignored(0)
    num_gpu_blocks: int = ignored(0)
    eviction_type: str = ignored("recompute")
    prefill_interval: int = ignored(16)
    prefix_cache_state_budget: int = ignored(0)
    prefix_cache_decode_state_interval: int = ignored(0)
    eager_mode: bool = ignored(False)
    thread_safe: bool = ignored(False)
    cudagraph_capture_batch_sizes: list[int] | None = ignored(None)
    distributed_executor_backend: str | None = ignored(None)
    mp_engine_backend: str = ignored("mp")
    enable_mp_engine: bool = ignored(False)
    enable_microbatch: bool = ignored(False)
    enable_eplb: bool = ignored(False)
    enable_transfer_obj_ref: bool = ignored(False)


def is_follower(config: EngineConfig | None) -> bool:
    """Whether this process only runs ranks for node 0."""
    return isinstance(config, TurbomindEngineConfig) and config.node_rank > 0


@dataclasses.dataclass
class VisionConfig(Options):
    """Accepted for LMDeploy's sake. The memory plan decides how many tiles run at once, and any thread may call."""

    max_batch_size: int = ignored(1)
    thread_safe: bool = ignored(False)


@dataclasses.dataclass
class SpeculativeConfig(Options):
    """How tokens are drafted. docs/python.md describes each field."""

    method: str = dataclasses.field(metadata={"rule": _METHOD})
    model: str | os.PathLike[str] | None = option("", optional(instance((str, os.PathLike), "a folder or a Hub id")))
    num_speculative_tokens: int | None = option(None, integer(1, MAX_DRAFTS))
    dflash_block_size: int | None = option(None, integer(2, MAX_DRAFTS + 1))

    def __post_init__(self) -> None:
        super().__post_init__()
        method = f"the speculative method {self.method!r}"
        if self.method in DRAFTERS and not self.model:
            raise InvalidArgumentError(
                f"{method} needs a drafter; set model (--speculative-draft-model) to its folder or Hub id"
            )
        if self.method in _WITHOUT_DRAFTER and self.model:
            raise InvalidArgumentError(
                f"{method} takes no drafter; remove model (--speculative-draft-model), or set the method to the "
                f"drafter's own, which is one of {', '.join(DRAFTERS)}"
            )
        if self.method == "none" and self.num_speculative_tokens is not None:
            raise InvalidArgumentError(
                f"{method} makes no drafts; remove num_speculative_tokens (--speculative-num-draft-tokens)"
            )
        if self.method not in ("dflash", "dspark") and self.dflash_block_size is not None:
            raise InvalidArgumentError(
                f"{method} drafts no blocks, as dflash and dspark do; remove dflash_block_size "
                "(--speculative-dflash-block-size)"
            )

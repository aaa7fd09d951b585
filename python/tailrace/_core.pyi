"""The C++ engine. Private: `tailrace.pipeline` is the interface."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

class TailraceError(RuntimeError): ...
class CheckpointError(TailraceError): ...
class InvalidArgumentError(TailraceError, ValueError): ...
class OutOfMemoryError(TailraceError): ...
class DeviceError(TailraceError): ...

class Gpu:
    index: int
    name: str
    compute_capability: int
    total_bytes: int
    kernel_paths: list[str]
    problem: str

class Survey:
    build_version: str
    driver_needed: str
    driver_version: str
    cublas_path: str
    gpus: list[Gpu]
    problem: str

def survey_cuda(library_folders: Sequence[str]) -> Survey: ...
def cpu_kernel_paths() -> list[str]:
    """Those that this processor runs, best first."""

def default_thread_count() -> int: ...

class EngineOptions:
    def __init__(self) -> None: ...
    device: Literal["auto", "cuda", "cpu"]  # `auto` obeys TAILRACE_DEVICE.
    tp: int
    devices: list[int]
    nnodes: int
    node_rank: int
    dist_init_addr: str
    num_threads: int  # 0: the physical cores allowed.
    dtype: Literal["auto", "float16", "bfloat16"]
    model_format: str  # Empty, or a claim to check against the tensors.
    config_overrides: str  # Empty, or a JSON object merged into config.json.
    rope_scaling_factor: float
    session_len: int  # 0: the smaller of the model's limit and the pool.
    max_batch_size: int  # 0: chosen for the device.
    max_prefill_token_num: int
    cache_max_entry_count: float  # Under 1, a share of free memory; from 1 up, a count of pages.
    enable_prefix_caching: bool
    library_folders: list[str]
    quant_policy: int
    activations: str
    batch_invariant: bool
    head_shortlist: bool
    adapters: dict[str, Path]
    language_model_only: bool  # Loads neither the tower nor what serves image rows alone.
    mask_wait_seconds: float  # The least that a step waits before it leaves out the rows that lack their masks.
    max_tile_batch: int  # The most tiles that the tower encodes in one step. 0: chosen for the device.
    tile_cache_size: int  # The encoded tiles kept on the device. 0: chosen for the device.

class Picture:
    """8-bit RGB pixels, already resized and padded to a whole number of tiles each way."""

    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        """Copies and hashes [height, width, 3] without the GIL. Any number of requests may then share it."""

    def tobytes(self) -> bytes: ...
    width: int
    height: int

class TokenIndex:
    def __init__(self, library: str, tokens: bytes, lengths: Sequence[int]) -> None:
        """Indexes the joined tokens without the GIL, through llguidance's extension. The last ends every grammar."""

class Grammar:
    """A place in a grammar, which never changes."""

    def __init__(self, index: TokenIndex, grammar: str, field: str, end_ids: Sequence[int]) -> None:
        """Compiles without the GIL. Errors name `field`. `end_ids` are allowed wherever the reply is complete."""

    mask: bytes  # A bit for each token that may come next, in 32-bit words.
    def after(self, token: int) -> Grammar | None:
        """None if nothing may follow."""

class Request:
    """Integers may have any size: a seed wraps, a limit saturates, and any other misfit fails the request."""

    def __init__(self) -> None: ...
    prompt: list[int]
    max_new_tokens: int  # -1: the rest of the context. 0: the prompt alone, for its logits or loss.
    min_new_tokens: int  # Until then the stop tokens are banned.
    temperature: float  # 0 is greedy.
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop_token_ids: list[int]
    bad_token_ids: list[int]
    allowed_token_ids: list[int]  # If not empty, no other token is drawn.
    logit_bias: dict[int, float]
    logprobs: int  # -1: none. N: the chosen token's and the best N.
    prompt_logprobs: bool
    prompt_top_logprobs: int  # With `prompt_logprobs`: the best N in each place too, up to 20.
    output_logits: Literal["none", "generation", "all"]
    output_hidden_states: Literal["none", "generation", "all"]
    stream: bool  # False: one update, at the end.
    adapter_name: str  # Empty for none.
    cache_salt: str  # Requests share cached pages only under equal salts.
    caller: int  # Callers take turns. 0: one caller for the requests that are submitted together.
    def set_grammar(self, grammar: Grammar) -> None:
        """The reply keeps to it, and ends as `complete` where nothing may follow."""

    def add_embeddings(self, first_token: int, rows: NDArray[np.float32]) -> None:
        """`rows` stand in for the embeddings of the prompt's tokens from `first_token` on."""

    def add_image(self, first_token: int, picture: Picture) -> None:
        """Its `VisionInfo.image_rows` rows stand in for the prompt's tokens from `first_token` on, of any valid ids.

        XComposer's 4KHD and 2.5 take the padded picture whole; the engine adds the global view and the separators.
        Elsewhere the rows are the tiles', row by row, so a thumbnail or a tile between text is a picture of its own.
        """

class Update:
    """What a request has gained since its last update."""

    request_id: int
    token_ids: list[int]  # A stop token is included, as the last.
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]  # Best first. Like all these lists, it is made anew at each reading.
    prompt_logprobs: list[float]  # Of each prompt token after the first.
    prompt_top_logprobs: list[dict[int, float]]  # For each of those places, if the request asks for any.
    logits: NDArray[np.float32] | None  # [rows, vocabulary]; a token's row is the one it was drawn from.
    hidden_states: NDArray[np.float32] | None  # After the final norm, for the same rows.
    cached_tokens: int
    running_seconds: float  # From the start of the request's first step until now.
    finish_reason: Literal["stop", "length", "abort", "error", "complete"] | None
    error_code: str  # invalid_request, context_length_exceeded, internal_error or engine_unavailable.
    error_message: str

class VisionInfo:
    dtype: str  # The tower's.
    tile_size: int  # Pixels a side.
    tile_rows: int  # The prompt's tokens that one tile fills: 1 where the tower takes pictures whole.
    # InternVL2's config, with 1, 1 and False where it does not tile. Other families leave them at 0, 0 and False.
    min_dynamic_patch: int
    max_dynamic_patch: int
    use_thumbnail: bool
    max_picture_tiles: int  # A larger picture fails its request. 0: only the session limits it.
    max_tile_batch: int
    tile_cache_size: int
    def image_rows(self, columns: int, rows: int) -> int:
        """The prompt's tokens that a picture of so many tiles across and down fills."""

class EngineInfo:
    family: str  # Such as llama, internvl2 or qwen2_5_vl.
    variant: str  # Of xcomposer2: vl, 4khd or 2.5. Of InternVL: its decoder's family. Otherwise empty.
    vision: VisionInfo | None  # None for a text model, and under `language_model_only`.
    model_format: str  # hf, awq, gptq, compressed-tensors or fp8.
    dtype: str
    device: str
    vocab_size: int
    hidden_size: int
    session_len: int
    context_limit: int  # The model's own.
    max_batch_size: int
    rank_weight_bytes: list[int]
    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    notices: list[str]  # Lines for the user: the device chosen, a shortened session.
    warnings: list[str]  # Such as a GPU that could not be used.

class EngineStats:
    running: int
    waiting: int
    pages_in_use: int
    pages_cached: int
    pages: int
    steps: int
    preemptions: int
    late_masks: int  # Draws that were put off because their masks came late.
    tiles_encoded: int  # Passes through the tower, global views included.
    tiles_reused: int  # Tiles that a request found encoded. Those within its cached pages count as neither.
    fault: str  # Empty while the device is healthy.

class Engine:
    def __init__(self, folder: str, options: EngineOptions, progress: Callable[[int, int], None] | None) -> None:
        """Loads without the GIL. `progress` gets bytes read and bytes in all; what it raises ends the load."""

    @property
    def info(self) -> EngineInfo: ...
    def stats(self) -> EngineStats: ...
    def step_sizes(self) -> dict[int, int]:
        """From a count of tokens to how many steps have computed that many."""

    def set_unused_ids(self, ids: Sequence[int]) -> None:
        """Before the first request: the head's ids that have no token, which are then neither drawn nor listed."""

    def submit(self, requests: Sequence[Request]) -> list[int]:
        """Queues them together. Each ends with exactly one update that has a finish reason, a bad one included."""

    def cancel(self, request_id: int) -> None: ...
    def poll(self, timeout_seconds: float, most_listed: int = 0) -> list[Update]:
        """Waits without the GIL for updates, at most one a request. Empty after the timeout, or once closed.

        With `most_listed`, the lists of likeliest tokens have about that many entries in all, and the rest come later.
        Such a request may so have several updates though it does not stream.
        """

    def close(self) -> None:
        """Aborts what is running, whose last updates can still be polled, and frees all memory."""

def follow(
    folder: str,
    options: EngineOptions,
    progress: Callable[[int, int], None],
    announce: Callable[[list[str], list[str]], None],
) -> None:
    """A node above 0: loads, announces its notices and warnings, and runs node 0's steps until that closes."""

class RankMemory:
    device: str
    free_bytes: int
    weight_bytes: int
    step_bytes: int
    cache_bytes: int

class Inspection:
    """A field is empty or 0 if a problem kept it from being found."""

    family: str
    variant: str
    model_format: str
    dtype: str
    context_limit: int
    ranks: list[RankMemory]
    cache_tokens: int
    session_len: int
    max_batch_size: int
    notes: list[str]
    misfit: str
    problems: list[str]

def inspect(folder: str, options: EngineOptions, gpu_bytes: int) -> Inspection:
    """For this machine, or for GPUs of `gpu_bytes` each if that is not 0."""

class QuantizationJob:
    def __init__(self, source: str, options: EngineOptions, format: str, group_size: int, symmetric: bool) -> None:
        """Reads only headers, refuses a model that the recipe does not suit, and opens the device."""

    family: str
    variant: str
    layers: int
    context_limit: int
    vision: VisionInfo | None  # Without the limits of an engine.
    is_on_cpu: bool
    notices: list[str]
    warnings: list[str]
    output_bytes: int
    def check(self, sample: Request) -> None:
        """Raises unless its prompt and images suit the model."""

    def check_room(self, tokens: int) -> None:
        """Raises OutOfMemoryError if the device cannot hold so many calibration tokens."""

    def run(self, samples: Sequence[Request], folder: str, layer_done: Callable[[int, bool], None]) -> None:
        """Writes the weights' files without the GIL, going on from those that an equal run left in `folder`.

        `layer_done` gets the count of finished layers, and whether the last came from that earlier run.
        """

def available_memory() -> int:
    """The bytes of the host's memory that this process may still take."""

def divergences(first: NDArray[np.float32], second: NDArray[np.float32]) -> tuple[list[float], int]:
    """KL(first || second) for each row of logits, and the count of rows whose best tokens agree."""

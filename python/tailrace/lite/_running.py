"""Runs a whole model for the quantiser: to sample text, and for its logits."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tailrace import _core
from tailrace._engine_config import TurbomindEngineConfig
from tailrace._log import notice
from tailrace._runtime.raw_job import RawJob, RawOutput
from tailrace._runtime.runner import Batch, Runner
from tailrace.text.prompts import EncodedPrompt

_PAGE_TOKENS = 64
_MOST_SEQUENCES = 64
_PREFILL_TOKENS = 2048


@dataclasses.dataclass(frozen=True)
class Hardware:
    device: Any = "auto"
    devices: list[int] | None = None
    num_threads: int | None = None

    @classmethod
    def named(cls, device: object, num_threads: int | None) -> "Hardware":
        parts = re.fullmatch(r"(auto|cpu|cuda)|cuda:([0-9]{1,4})", str(device))
        if not parts:
            raise _core.InvalidArgumentError(
                f"device is {device!r}; set it to auto, cpu, cuda, or a GPU such as cuda:1"
            )
        return cls(parts[1] or "cuda", [int(parts[2])] if parts[2] else None, num_threads)

    def settled(self, on_cpu: bool) -> "Hardware":
        return Hardware("cpu", None, self.num_threads) if on_cpu else dataclasses.replace(self, device="cuda")

    def config(self, **fields: Any) -> TurbomindEngineConfig:
        return TurbomindEngineConfig(**vars(self), **fields)


@contextlib.contextmanager
def loaded(folder: Path, hardware: Hardware, sequences: int, length: int | None, **fields: Any) -> Iterator[Runner]:
    """With room for so many sequences if it can be had. A model that the GPU cannot hold runs on the CPU."""
    sequences = min(sequences, _MOST_SEQUENCES)
    fields |= {"session_len": length, "max_batch_size": sequences, "max_prefill_token_num": _PREFILL_TOKENS}
    runner = _load(folder, hardware, fields, pages=length and sequences * (length // _PAGE_TOKENS + 2))
    try:
        yield runner
    finally:
        runner.close()


def _load(folder: Path, hardware: Hardware, fields: dict[str, Any], pages: int | None) -> Runner:
    def load(where: Hardware, **cache: int) -> Runner:
        return Runner(folder, where.config(enable_prefix_caching=False, **fields, **cache), None, None, None)

    if pages:
        with contextlib.suppress(_core.OutOfMemoryError):
            return load(hardware, cache_max_entry_count=pages)
    try:
        return load(hardware)
    except _core.OutOfMemoryError:
        if hardware.device == "cpu":
            raise
    runner = load(hardware.settled(on_cpu=True))
    notice(f"the GPU cannot hold all of {folder}, so this step runs on the CPU, which is far slower")
    return runner


def pictures_of(sample: Sequence[int]) -> list[tuple[int, _core.Picture]]:
    return sample.pictures if isinstance(sample, EncodedPrompt) else []


def image_rows(sample: list[int], vision: _core.VisionInfo | None) -> list[range]:
    if vision is None:
        return []
    size = vision.tile_size
    return [
        range(first, first + vision.image_rows(picture.width // size, picture.height // size))
        for first, picture in pictures_of(sample)
    ]


def request_for(sample: Sequence[int], **fields: Any) -> _core.Request:
    request = _core.Request()
    for name, value in {"prompt": list(sample), "max_new_tokens": 0, **fields}.items():
        setattr(request, name, value)
    for first_token, picture in pictures_of(sample):
        request.add_image(first_token, picture)
    return request


def raw_outputs(runner: Runner, requests: Sequence[_core.Request]) -> Iterator[RawOutput]:
    """The requests' outputs, as they come. The first that fails ends them all."""
    jobs = [RawJob(index, request) for index, request in enumerate(requests)]
    with contextlib.closing(Batch(runner, jobs).results()) as results:
        for output in results:
            if output.finish_reason == "error":
                raise _core.TailraceError(f"{runner.folder} does not run: {output.error_message}")
            yield output

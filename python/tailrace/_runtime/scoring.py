"""The logits and the loss of given token ids."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from tailrace import _core
from tailrace._options import TOKEN_ID, list_of
from tailrace._runtime.generation import mean_loss
from tailrace._runtime.raw_job import RawJob, RawOutput
from tailrace._runtime.runner import Batch, Runner
from tailrace._runtime.tensors import as_float32, tensor_maker
from tailrace.text.tokenizer import token_ids


def _job(index: int, ids: list[int], adapter: str) -> RawJob:
    request = _core.Request()
    request.prompt, request.max_new_tokens, request.stream = ids, 0, False
    request.adapter_name = adapter
    return RawJob(index, request)


def _rows(name: str, given: Any) -> list[list[int]]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    nested = (
        isinstance(listed, (list, tuple)) and listed and not TOKEN_ID.holds(listed[0]) and hasattr(listed[0], "__len__")
    )
    return [token_ids(name, ids) for ids in (listed if nested else [listed])]


def _sequences(input_ids: Any, shortest: int, keeps_places: bool = False) -> list[list[int]]:
    # As transformers' tokenizers return them.
    given = input_ids if isinstance(input_ids, Mapping) and "input_ids" in input_ids else {"input_ids": input_ids}
    sequences = _rows("input_ids", given["input_ids"])
    if (mask := given.get("attention_mask")) is not None:
        masks = _rows("attention_mask", mask)
        if list(map(len, masks)) != list(map(len, sequences)):
            raise _core.InvalidArgumentError("attention_mask must have the shape of input_ids")
        if keeps_places and any(row != sorted(row, reverse=True) for row in masks):
            raise _core.InvalidArgumentError("padding before a token would shift its row of logits; pad on the right")
        sequences = [list(itertools.compress(ids, row)) for ids, row in zip(sequences, masks, strict=True)]
    for index, ids in enumerate(sequences):
        if len(ids) < shortest:
            raise _core.InvalidArgumentError(f"sequence {index} has {len(ids)} tokens; give at least {shortest}")
    return sequences


def _scores(runner: Runner, jobs: list[RawJob]) -> list[RawOutput]:
    scores = []
    with contextlib.closing(Batch(runner, jobs).results()) as results:
        for score in results:
            if score.finish_reason == "error":
                callers_fault = score.error_code in ("invalid_request", "context_length_exceeded")
                kind = _core.InvalidArgumentError if callers_fault else _core.TailraceError
                raise kind(f"sequence {score.index}: {score.error_message}")
            scores.append(score)
    return sorted(scores, key=lambda score: score.index)


def mean_losses(runner: Runner, input_ids: Any, adapter: str) -> list[float]:
    jobs = [_job(index, ids, adapter) for index, ids in enumerate(_sequences(input_ids, shortest=2))]
    for job in jobs:
        job.request.prompt_logprobs = True
    return [mean_loss(score.prompt_logprobs) for score in _scores(runner, jobs)]


def padded_logits(runner: Runner, input_ids: Any, embeddings: Any, ranges: Any, adapter: str) -> Any:
    import numpy as np

    sequences = _sequences(input_ids, shortest=1, keeps_places=True)
    jobs = [_job(index, ids, adapter) for index, ids in enumerate(sequences)]
    for job in jobs:
        job.request.output_logits = "all"
    if embeddings is not None or ranges is not None:
        _add_embeddings(jobs, embeddings, ranges, runner.info.hidden_size)
    scores = _scores(runner, jobs)
    logits = np.zeros((len(jobs), max(map(len, sequences)), runner.info.vocab_size), np.float32)
    for score in scores:
        logits[score.index, : len(score.logits)] = score.logits
    return tensor_maker()(logits)


def _add_embeddings(jobs: list[RawJob], embeddings: Any, ranges: Any, hidden_size: int) -> None:
    if embeddings is None or ranges is None or not len(embeddings) == len(ranges) == len(jobs):
        raise _core.InvalidArgumentError(
            f"input_embeddings and input_embedding_ranges each need one list (or None) for each of the {len(jobs)} "
            "sequences"
        )
    for job, blocks, spans in zip(jobs, embeddings, ranges, strict=True):
        blocks, spans = ([] if given is None else given for given in (blocks, spans))
        if len(blocks) != len(spans):
            raise _core.InvalidArgumentError(
                f"sequence {job.index} has {len(blocks)} embeddings but {len(spans)} ranges"
            )
        for block, span in zip(blocks, spans, strict=True):
            list_of(TOKEN_ID).check("an embedding's range", span)
            rows = as_float32(block)
            if len(span) != 2 or rows.shape != (span[1] - span[0], hidden_size):
                raise _core.InvalidArgumentError(
                    f"sequence {job.index} has an embedding of shape {rows.shape} for the range {span}; a range is "
                    f"(begin, end), and its embedding has end - begin rows of {hidden_size}"
                )
            job.request.add_embeddings(int(span[0]), rows)

"""A loaded model that gives a vector or scores for each text."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tailrace import _core
from tailrace._core import CheckpointError, InvalidArgumentError, TailraceError
from tailrace._engine_config import EngineConfig, SpeculativeConfig
from tailrace._loading.loading import load_pooling
from tailrace._pooling.inputs import Input, InputEncoder, Reading
from tailrace._pooling.recipe import Recipe
from tailrace._runtime.dispatcher import Dispatcher, Job
from tailrace.text.vocabulary import Vocabulary, load_vocabulary

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

    Vectors = NDArray[float32]
else:
    Vectors = Any

Use = Literal["generate", "embed", "rerank", "classify", "reward"]
_VERBS = {
    "generate": "generate text",
    "embed": "embed",
    "rerank": "rerank",
    "classify": "classify",
    "reward": "give rewards",
}
_CHUNKS_AHEAD = 6
_INTERRUPT_SECONDS = 0.1


class WrongUseError(InvalidArgumentError):
    """The model is for something else."""


def generator_refusal(use: Use) -> WrongUseError:
    return WrongUseError(
        f"this model generates text, and cannot {_VERBS[use]}; load a model that is made for that. If this one is, but "
        "its files do not say so, load it with task='embed' or task='rerank' (--task)"
    )


@dataclasses.dataclass
class _Result:
    future: "Future[Vectors]"
    outcome: "Vectors | TailraceError"
    finish_reason: str = "stop"


class _PoolingJob(Job[_Result]):
    def __init__(self, request: _core.PoolingRequest) -> None:
        super().__init__(0, request)  # type: ignore[arg-type]
        self.future: Future[Vectors] = Future()

    def advance(self, update: _core.Update) -> list[_Result]:
        if (vectors := update.hidden_states) is None or update.finish_reason != "length":
            return [self.fail(update.error_code, update.error_message or "the pipeline was closed")]
        self.finished = True
        return [_Result(self.future, vectors)]

    def fail(self, code: str, message: str) -> _Result:
        self.finished = True
        return _Result(self.future, (InvalidArgumentError if code == "invalid_request" else TailraceError)(message))


def _settle(results: list[_Result]) -> None:
    for result in results:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It was cancelled.
            if isinstance(result.outcome, TailraceError):
                result.future.set_exception(result.outcome)
            else:
                result.future.set_result(result.outcome)


def with_scored_tokens(folder: Path, recipe: Recipe) -> _core.PoolingRecipe:
    """For the engine, which knows no words."""
    if recipe.scored_words:
        codec = load_vocabulary(folder).codec
        tokens = [token for word in recipe.scored_words if (token := codec.token_id(word)) is not None]
        if len(tokens) < len(recipe.scored_words):
            raise CheckpointError(f"the tokenizer of {folder} lacks {' or '.join(recipe.scored_words)} as one token")
        recipe.engine.scored_tokens = tokens
    return recipe.engine


class Pooler:
    """It closes when the last pipeline lets go of it, or when Python exits."""

    def __init__(self, folder: Path, recipe: Recipe, config: EngineConfig, speculation: SpeculativeConfig | None):
        self.engine, vocabulary = load_pooling(folder, with_scored_tokens(folder, recipe), config, speculation)
        self.vocabulary: Vocabulary = vocabulary
        self.recipe, self.info, self.width = recipe, self.engine.info, self.engine.width
        self.adapter_names: list[str] = []
        self.dispatcher = Dispatcher(self.engine)
        self.close = weakref.finalize(self, self.dispatcher.close)
        try:
            self.encoder = InputEncoder(vocabulary, recipe, self.info)
        except BaseException:
            self.close()
            raise

    @property
    def labels(self) -> list[str]:
        return [str(self.recipe.labels.get(str(index), f"LABEL_{index}")) for index in range(self.width)]

    def refusal(self, use: Use) -> WrongUseError | None:
        uses: tuple[Use, ...]
        if self.recipe.gives == "vectors":
            uses, purpose = ("embed",), "makes embeddings, through pipe.embed or /v1/embeddings"
        elif self.width == 1:
            uses = ("rerank", "classify", "reward")
            purpose = "scores texts, through pipe.rerank or /v1/rerank, and pipe.get_reward_score or /pooling"
        else:
            uses, purpose = ("classify",), f"sorts texts into {self.width} classes, through pipe.classify or /classify"
        return None if use in uses else WrongUseError(f"this model cannot {_VERBS[use]}: it {purpose}")

    def change_refusal(self) -> WrongUseError:
        return WrongUseError(
            "only a model that generates text can sleep, take new weights or adapters, or reset a prefix cache; close "
            "this one and load it again"
        )

    def submit(self, request: _core.PoolingRequest) -> "Future[Vectors]":
        """Cancelling the future cancels the request."""
        job = _PoolingJob(request)
        self.dispatcher.submit([job], _settle)
        del job.request  # The engine has a copy.
        running = weakref.ref(job)  # A cycle would keep the vectors until the next collection.
        job.future.add_done_callback(lambda _: self.dispatcher.cancel([left] if (left := running()) else []))
        return job.future

    def run(self, inputs: Sequence[Input], reading: Reading, use_tqdm: bool) -> Vectors:
        """Tokenises later inputs while the device works on earlier ones."""
        import numpy as np

        self.dispatcher.check_open()
        vectors = np.empty((len(inputs), self.width), np.float32)
        pending: collections.deque[Future[Vectors]] = collections.deque()
        done = 0
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [future.cancel() for future in pending])
            bar = None
            if use_tqdm:
                from tqdm import tqdm

                bar = stack.enter_context(tqdm(total=len(inputs), unit="text"))

            def collect(left: int) -> None:
                nonlocal done
                while pending and (len(pending) > left or pending[0].done()):
                    with contextlib.suppress(concurrent.futures.TimeoutError):
                        part = self.checked([pending[0].result(_INTERRUPT_SECONDS)])
                        pending.popleft()
                        vectors[done : done + len(part)] = part
                        done += len(part)
                        if bar is not None:
                            bar.update(len(part))

            for chunk in self.encoder.chunks(inputs, reading):
                pending.append(self.submit(chunk.request))
                collect(_CHUNKS_AHEAD)
            collect(0)
        return vectors

    def checked(self, parts: Iterable[Vectors]) -> Vectors:
        """Joins the results of `submit`."""
        import numpy as np

        first, *rest = parts
        vectors = np.concatenate([first, *rest]) if rest else first
        if not np.isfinite(vectors).all():
            advice = "Its values may overflow float16: try dtype='bfloat16', or check"
            raise TailraceError(
                f"the model's result holds a NaN or an infinity. {advice if self.info.dtype == 'float16' else 'Check'} "
                "the weights for damage"
            )
        return vectors

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise InvalidArgumentError(f"dimensions is {dimensions}; set it between 1 and the model's {self.width}")

    def embeddings(self, vectors: Vectors, dimensions: int | None, normalize: bool | None) -> Vectors:
        """It may overwrite `vectors`."""
        import numpy as np

        vectors = np.ascontiguousarray(vectors[:, : dimensions or self.recipe.dimensions])
        if self.recipe.normalizes if normalize is None else normalize:
            vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-12)[:, None]
        return vectors

    def ranking(self, logits: Vectors, top_n: int | None) -> list[tuple[int, float]]:
        """Indices and scores, best first. Logits tell apart what a sigmoid rounds to 1."""
        order = (-logits[:, 0]).argsort(kind="stable")[:top_n]
        best = logits[order, 0]
        return list(
            zip(order.tolist(), (_sigmoid(best) if self.recipe.ranks_by_sigmoid else best).tolist(), strict=True)
        )

    def probabilities(self, logits: Vectors) -> Vectors:
        import numpy as np

        if self.recipe.classifies_by == "none":
            return logits
        if self.recipe.classifies_by == "sigmoid" or self.width == 1:
            return _sigmoid(logits)
        powers: Vectors = np.exp(logits - logits.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        return powers


def _sigmoid(values: Vectors) -> Vectors:
    import numpy as np

    result: Vectors = np.exp(-np.logaddexp(np.float32(0), -values))
    return result

"""The pipeline's calls for models that generate nothing."""

import reprlib
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError
from tailrace._options import BOOLEAN, TEXT, integer, is_integer, optional
from tailrace._pooling.inputs import Input, Reading
from tailrace._pooling.pooler import Pooler, Use, Vectors, generator_refusal
from tailrace.text.tokenizer import token_ids


class RankedDocument(NamedTuple):
    index: int  # type: ignore[assignment]
    score: float
    text: str


def _inputs(name: str, given: Any) -> tuple[list[Input], bool]:
    """Also whether it is one input, and not a list of them."""
    listed = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(listed, list | tuple)
    alone = isinstance(listed, str) or (is_list and len(listed) > 0 and is_integer(listed[0]))
    items: list[Any] = [listed] if alone else list(listed) if is_list else [None]
    if all(isinstance(item, str) for item in items):
        return items, alone
    if all(isinstance(item, list | tuple) or hasattr(item, "tolist") for item in items):
        return [_ids(name, item) for item in items], alone
    if any(isinstance(item, str) for item in items):
        place = next(place for place, item in enumerate(items) if not isinstance(item, str))
        raise InvalidArgumentError(f"{name}[{place}] is {reprlib.repr(items[place])}; make it a string, or remove it")
    raise InvalidArgumentError(f"{name} is {reprlib.repr(given)}; give a string or token ids, or a list of either")


def _ids(name: str, given: Any) -> list[int]:
    """Checking each id in Python would take longer than a GPU does to read it."""
    is_plain = type(given) is list and set(map(type, given)) == {int} and min(given) >= 0
    return given if is_plain else token_ids(name, given)


def _reading(name: str, prompt: Any, prompt_name: Any, truncate: Any, **more: Any) -> Reading:
    optional(TEXT).check("prompt", prompt)
    optional(TEXT).check("prompt_name", prompt_name)
    BOOLEAN.check("truncate", truncate)
    return Reading(name, prompt=prompt, prompt_name=prompt_name, truncate=bool(truncate), **more)


class PoolingCalls:
    _pooler: Pooler | None = None

    def _pooler_for(self, use: Use) -> Pooler:
        if self._pooler is None:
            raise generator_refusal(use)
        if refusal := self._pooler.refusal(use):
            raise refusal
        return self._pooler

    def embed(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        use_tqdm: bool = False,
    ) -> Vectors:
        """A float32 array with a row for each of a list of texts, or one vector for one text."""
        pooler = self._pooler_for("embed")
        optional(integer(1, pooler.width)).check("dimensions", dimensions)
        optional(BOOLEAN).check("normalize", normalize)
        inputs, alone = _inputs("texts", texts)
        reading = _reading("texts", prompt, prompt_name, truncate, checks_frame=True)
        vectors = pooler.embeddings(pooler.run(inputs, reading, use_tqdm), dimensions, normalize)
        return vectors[0] if alone else vectors

    def rerank(
        self,
        query: str,
        documents: Any,
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
        use_tqdm: bool = False,
    ) -> list[RankedDocument]:
        """The documents, best first."""
        pooler = self._pooler_for("rerank")
        TEXT.check("query", query)
        optional(integer(1)).check("top_n", top_n)
        inputs, alone = _inputs("documents", documents)
        if alone or not all(isinstance(text, str) for text in inputs):
            raise InvalidArgumentError(f"documents is {reprlib.repr(documents)}; give a list of strings")
        logits = pooler.run(inputs, _reading("documents", prompt, prompt_name, truncate, query=query), use_tqdm)
        return [RankedDocument(index, score, str(inputs[index])) for index, score in pooler.ranking(logits, top_n)]

    def classify(self, texts: Any, *, truncate: bool = False, use_tqdm: bool = False) -> Vectors:
        """The probability of each of `labels`: a row for each of a list of texts, or one row for one text."""
        pooler = self._pooler_for("classify")
        inputs, alone = _inputs("texts", texts)
        rows = pooler.probabilities(pooler.run(inputs, _reading("texts", None, None, truncate), use_tqdm))
        return rows[0] if alone else rows

    @property
    def labels(self) -> list[str]:
        """A classifier's classes. Empty for any other model."""
        return self._pooler.labels if self._pooler and not self._pooler.refusal("classify") else []

    def get_reward_score(self, input_ids: Any) -> list[float]:
        """One score for a list of ids, or for each of a list of them. Texts are tokenised with no template."""
        pooler = self._pooler_for("reward")
        inputs, _ = _inputs("input_ids", input_ids)
        scores: list[float] = pooler.run(inputs, Reading("input_ids"), use_tqdm=False)[:, 0].tolist()
        return scores

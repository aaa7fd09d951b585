"""Logprobs in each protocol's layout. A reply may have millions, so each is written only as it is sent."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace._http.wire import Sliced, finite, to_json
from tailrace.text.vocabulary import Vocabulary

Scores = dict[int, float]  # In one place: the likeliest tokens, and the one that stands there.


def best_first(scores: Scores, count: int | None = None) -> list[tuple[int, float]]:
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:count]
    return [(token, finite(scores[token])) for token in ranked]


def column(tokens: Sequence[int], scores: Sequence[Scores], describe: Callable[[int, Scores], Any]) -> Sliced:
    return Sliced(lambda: map(to_json, map(describe, tokens, scores)))


def pairs(tokens: Sequence[int], scores: Sequence[Scores]) -> Sliced:
    """LMDeploy's."""
    return column(tokens, scores, lambda token, best: (finite(best[token]), token))


class TokenNames:
    """What one request's tokens are called. `as_ids` is vLLM's `return_tokens_as_token_ids`."""

    def __init__(self, vocabulary: Vocabulary, as_ids: bool = False) -> None:
        def name(token: int) -> str:
            data = vocabulary.to_bytes([token], skip_special=False)
            return f"token_id:{token}" if as_ids else data.decode(errors="backslashreplace")

        def opening(token: int) -> str:
            fields = {"token": name(token), "bytes": list(vocabulary.to_bytes([token], skip_special=False))}
            return f'{to_json(fields)[:-1]},"logprob":'

        self.of, self._opening = functools.cache(name), functools.cache(opening)

    def entries(self, tokens: Sequence[int], scores: Sequence[Scores], count: int) -> Sliced:
        """As chat completions and Responses have them."""
        opening = self._opening

        def entry(token: int, best: Scores) -> str:
            others = ",".join([f"{opening(other)}{logprob!r}}}" for other, logprob in best_first(best, count)])
            return f'{opening(token)}{finite(best[token])!r},"top_logprobs":[{others}]}}'

        return Sliced(lambda: map(entry, tokens, scores))

    def by_name(self, best: Scores) -> dict[str, float]:
        """Where two tokens have one name, the likelier."""
        named: dict[str, float] = {}
        for token, logprob in best_first(best):
            named.setdefault(self.of(token), logprob)
        return named

    def of_prompt(self, scores: Sequence[Scores], count: int) -> Sliced:
        """vLLM's `prompt_logprobs`. A token has a rank only among the likeliest `count`."""

        def place(best: Scores) -> dict[int, Any]:
            return {
                token: {"logprob": logprob, "rank": rank if rank <= count else None, "decoded_token": self.of(token)}
                for rank, (token, logprob) in enumerate(best_first(best), 1)
            }

        def places() -> Iterator[str]:
            return map(to_json, itertools.chain([None], map(place, scores)))

        return Sliced(places)

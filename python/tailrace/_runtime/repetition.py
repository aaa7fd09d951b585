"""Finds where a reply has begun to loop."""

import collections
from collections.abc import Sequence

from tailrace._core import InvalidArgumentError

WINDOW = 1024  # Of a reply's last tokens, as in LMDeploy.


def check_repetition(size: int, threshold: int) -> None:
    if bool(size) != bool(threshold):
        raise InvalidArgumentError(
            "repetition_ngram_size and repetition_ngram_threshold go together; set both or neither"
        )
    if size + threshold - 1 > WINDOW:
        raise InvalidArgumentError(
            f"repetition_ngram_size is {size}, which cannot stand {threshold} times in the last {WINDOW} tokens; "
            "lower it or repetition_ngram_threshold"
        )


class RepetitionWatch:
    """A reply ends once its last `size` tokens stand `threshold` times in the window, overlapping or not."""

    def __init__(self, size: int, threshold: int, min_tokens: int) -> None:
        self._size, self._threshold, self._unwatched = size, threshold, min_tokens
        self._last: collections.deque[int] = collections.deque(maxlen=size)
        # Only their hashes, so that long n-grams take no more memory than short ones.
        self._grams: collections.deque[int] = collections.deque()
        self._counts: collections.Counter[int] = collections.Counter()

    def end_in(self, ids: Sequence[int]) -> int | None:
        """How many of these, the reply's next tokens, it keeps if it ends among them."""
        for count, token in enumerate(ids, 1):
            self._last.append(token)
            self._unwatched -= 1
            if len(self._last) < self._size:
                continue
            self._grams.append(gram := hash(tuple(self._last)))
            self._counts[gram] += 1
            if len(self._grams) > WINDOW - self._size + 1:
                self._forget(self._grams.popleft())
            if self._counts[gram] >= self._threshold and self._unwatched <= 0:
                return count
        return None

    def _forget(self, gram: int) -> None:
        self._counts[gram] -= 1
        if not self._counts[gram]:
            del self._counts[gram]

"""Which nodes have seen the start of a prompt, and so are likely to hold its pages."""

import collections
import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

_RUN_CHARACTERS = 64
_MOST_MARKS = 256  # Of one prompt.
_REMEMBERED_MARKS = 2**18


def _pieces(prompt: Any) -> Iterator[str]:
    """A later turn repeats whole messages, but merely the start of a bare text or of token ids."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        yield from (json.dumps(message, sort_keys=True) for message in prompt)
    elif isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        yield from _pieces(prompt[0])
    elif isinstance(prompt, (list, str)):
        start = 0
        # Runs grow with the text, so that a long prompt needs few marks.
        while (end := start + max(_RUN_CHARACTERS, start // 16)) <= len(prompt):
            yield str(prompt[start:end])
            start = end


def marks_of(context: Any, prompt: Any) -> list[bytes]:
    """A hash of each longer start of the prompt. `context` is all else that the cached pages depend on."""
    digest = hashlib.blake2b(json.dumps(context).encode(), digest_size=12)
    marks = []
    for piece in _pieces(prompt):
        digest.update(piece.encode(errors="surrogatepass"))
        marks.append(digest.digest())
    return marks[:1] + marks[1:][-_MOST_MARKS:]


class Affinity:
    def __init__(self) -> None:
        self._holders: collections.OrderedDict[bytes, tuple[int, ...]] = collections.OrderedDict()

    def holders(self, marks: list[bytes], nodes: Collection[int]) -> list[int]:
        """Those of `nodes` that have seen the longest start."""
        for mark in reversed(marks):
            if found := [node for node in self._holders.get(mark, ()) if node in nodes]:
                return found
        return []

    def note(self, marks: list[bytes], node: int, living: Collection[int]) -> None:
        for mark in marks:
            others = (other for other in self._holders.pop(mark, ()) if other != node and other in living)
            self._holders[mark] = (*others, node)
        while len(self._holders) > _REMEMBERED_MARKS:
            self._holders.popitem(last=False)

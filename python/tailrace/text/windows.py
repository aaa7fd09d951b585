"""Tokenises a long text a window at a time, as the libraries take a hundred bytes of memory for each byte of text.

Windows overlap, and the overlap is also tokenised alone. Where those ids agree with the end of one window and the
beginning of the next, neither cut has reached, so the ids on both sides are those of the whole text.
"""

import dataclasses
from collections.abc import Callable

from tailrace._core import InvalidArgumentError
from tailrace.text.codec import shared_length

Encode = Callable[[list[str]], list[list[int]]]

_LEAST_BYTES, _USUAL_BYTES, _MOST_BYTES = 2**16, 2**19, 900_000  # tiktoken fails on a million blanks.
_CALL_BYTES = 2**20  # Of several texts: enough for a dozen long prompts to share the threads.
_BYTES_A_TOKEN = 8  # So that nearly every text that fits is one window.
_OVERLAP = 2048
_SHIFTS = 256  # In a run of one character, an overlap must begin where a token does.


@dataclasses.dataclass(frozen=True)
class Room:
    """How many of a text's tokens are wanted."""

    most: int | None = None  # Tokenising stops once it has passed this.
    keep_last: int | None = None  # In place of that, earlier tokens may be dropped.
    only_counted: bool = False  # So the model's context need not hold them.

    @property
    def window_bytes(self) -> int:
        return min(max(_BYTES_A_TOKEN * (self.most or _USUAL_BYTES), _LEAST_BYTES), _USUAL_BYTES)


UNLIMITED = Room()


class Unfinished(list[int]):
    """The ids with which a text begins, which are already too many."""


def encode_within(room: Room, encode: Encode, texts: list[str]) -> list[list[int]]:
    """Short texts go several to a call, which a tokenizer spreads over its threads."""
    lengths = list(map(len, texts))
    if texts and 4 * max(lengths) <= room.window_bytes and 4 * sum(lengths) <= _CALL_BYTES:
        return encode(texts)
    results: list[list[int]] = []
    short: list[str] = []
    size = 0
    for text in texts:
        is_long = _window_end(text, 0, room.window_bytes) < len(text)
        most_bytes = len(text) * (1 if text.isascii() else 4)
        if short and (is_long or size + most_bytes > _CALL_BYTES):
            results += encode(short)
            short, size = [], 0
        if is_long:
            results.append(_in_windows(room, lambda part: encode([part])[0], text))
        else:
            short.append(text)
            size += most_bytes
    return results + encode(short) if short else results


def _window_end(text: str, start: int, size: int) -> int:
    part = text[start : start + size]
    if part.isascii() or 4 * len(part) <= size:
        return start + len(part)
    return start + len(part.encode(errors="replace")[:size].decode(errors="ignore"))


def _in_windows(room: Room, encode: Callable[[str], list[int]], text: str) -> list[int]:
    done: list[int] = []
    start = known = 0  # Where the window begins, and how many of its ids `done` stands for.
    size = room.window_bytes
    end = _window_end(text, start, size)
    ids = encode(text[:end])
    while end < len(text):
        if room.most is not None and not room.keep_last:
            sure = ids[known : len(ids) - len(encode(text[end - _OVERLAP : end]))]
            if len(done) + len(sure) > room.most:
                return Unfinished(done + sure)
        # Tokenizers may cut a run of blanks, or of one character, by its whole length.
        in_run = len(set("".join(text[end - _OVERLAP // 2 : end].split()))) < 2
        seam = None if in_run and size < _MOST_BYTES else _seam(encode, text, ids, end, room.window_bytes)
        if seam:
            dropped, start, end, following, skipped = seam
            done += ids[known : len(ids) - dropped]
            ids, known, size = following, skipped, room.window_bytes
            if room.keep_last:
                del done[: -room.keep_last]
        elif size < _MOST_BYTES:
            size = min(2 * size, _MOST_BYTES)
            end = _window_end(text, start, size)
            ids = encode(text[start:end])
        else:
            raise InvalidArgumentError(
                f"the text has a run of over {_MOST_BYTES} bytes that this tokenizer reads as one word; break it up"
            )
    return done + ids[known:]


def _seam(
    encode: Callable[[str], list[int]], text: str, ids: list[int], end: int, size: int
) -> tuple[int, int, int, list[int], int] | None:
    """How many of `ids` to drop; the next window's start, end and ids; and how many of those to skip."""
    for start in range(end - _OVERLAP, end - _OVERLAP + _SHIFTS):
        overlap = encode(text[start:end])
        first = len(overlap) - shared_length(reversed(ids), reversed(overlap))
        if first <= len(overlap) // 2:
            following_end = _window_end(text, start, size)
            following = encode(text[start:following_end])
            last = shared_length(following, overlap)
            middle = (first + last) // 2
            return (len(overlap) - middle, start, following_end, following, middle) if first <= last else None
    return None

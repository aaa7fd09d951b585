"""Tokenises one text on several threads, in parts that overlap by a few words.

Each overlap is also tokenised alone. As with windows.py's, where its ids agree with those of the parts on both sides,
neither cut has reached them. Should any disagree, the text is read whole.
"""

import itertools
import re

from tailrace.text.windows import Encode

_LEAST_PART, _OVERLAP, _MOST_PARTS = 1024, 128, 16
_MARGIN = 2  # The tokens at each end of an overlap that its cuts may change.
_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z0-9]) (?=[A-Za-z0-9])")


def _overlaps(text: str, parts: int) -> list[tuple[int, int]]:
    found = []
    size = len(text) // parts
    for place in range(size, size * parts, size):
        start = _BETWEEN_WORDS.search(text, place, place + size // 4)
        if start and (end := _BETWEEN_WORDS.search(text, start.start() + _OVERLAP, place + size // 2)):
            found.append((start.start(), end.start()))
    return found


def encode_side_by_side(encode: Encode, text: str, threads: int) -> list[int]:
    """`encode` spreads its texts over so many threads."""
    parts = min(len(text) // _LEAST_PART, threads, _MOST_PARTS)
    if parts < 2 or not (overlaps := _overlaps(text, parts)):
        return encode([text])[0]
    edges = itertools.pairwise([(0, 0), *overlaps, (len(text), len(text))])
    # In their order, so that each thread gets a like share.
    spans = [span for before, after in edges for span in (before, (before[0], after[1]))][1:]
    ids, *rest = encode([text[start:end] for start, end in spans])
    for overlap, following in zip(rest[::2], rest[1::2], strict=True):
        sure = len(overlap) - _MARGIN
        if sure < 2 * _MARGIN or ids[-sure:] != overlap[_MARGIN:] or following[:sure] != overlap[:sure]:
            return encode([text])[0]
        ids[-sure:] = following[_MARGIN:]
    return ids

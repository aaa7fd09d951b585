"""What each tokenizer library provides."""

import abc
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence

from tailrace.text.files import AddedToken, TextSettings

# A control piece is a special token's id. A content piece is text, in which special spellings mean nothing.
Piece = int | str


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def shared_length(some: Iterable[object], others: Iterable[object]) -> int:
    """Of the beginning that they have in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, some, others)))


class Splitter:
    """Cuts the given tokens out of a text."""

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        self._pattern = re.compile(f"({any_of(ids)})")

    def __call__(self, text: str) -> list[Piece]:
        return [self._ids[part] if place % 2 else part for place, part in enumerate(self._pattern.split(text)) if part]


class Codec(abc.ABC):
    size: int  # One more than the largest id.
    added_tokens: list[AddedToken]
    unknown_id: int | None = None
    prefix_ids: Sequence[int] = ()  # What the tokenizer puts around a text unless its config says otherwise.
    suffix_ids: Sequence[int] = ()
    prefixes_space = False  # Whether decoding should take a space off the front.

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """Special spellings become their ids. Nothing is put around the texts."""

    @abc.abstractmethod
    def encode_pieces(self, pieces: list[Piece]) -> list[int]: ...

    @abc.abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Empty for an id that has no token."""

    @abc.abstractmethod
    def token_id(self, spelling: str) -> int | None: ...

    @abc.abstractmethod
    def spellings(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def unused_ids(self, vocab_size: int) -> list[int]:
        """Those below `vocab_size` that have no token."""

    def pair_frame(self) -> tuple[list[int], list[int], list[int], bool] | None:
        """What goes before, between and after a pair of texts, and whether the second has a token type of its own."""
        return None


class PlainCodec(Codec):
    """Gives added tokens to a library that knows nothing of them."""

    def __init__(self, settings: TextSettings, plain_size: int, built_in: Sequence[AddedToken] = ()) -> None:
        tokens = {token.text: token for token in (*built_in, *settings.added_tokens)}
        for text in settings.special_texts:
            if text not in tokens and (token_id := self._plain_id(text)) is not None:
                tokens[text] = AddedToken(text, token_id, special=True)
        self.added_tokens = list(tokens.values())
        self._added_ids = {token.text: token.id for token in self.added_tokens}
        self._added = {token.id: token for token in self.added_tokens}
        self._plain_size = plain_size
        self.size = max(plain_size, max(self._added, default=0) + 1)
        self._split_special = Splitter({token.text: token.id for token in self.added_tokens if token.special})
        self._split_ordinary = Splitter({token.text: token.id for token in self.added_tokens if not token.special})

    @abc.abstractmethod
    def _plain_encode(self, text: str, first: bool) -> list[int]: ...

    @abc.abstractmethod
    def _plain_bytes(self, token_id: int) -> bytes: ...

    @abc.abstractmethod
    def _plain_id(self, spelling: str) -> int | None: ...

    @abc.abstractmethod
    def _plain_spellings(self) -> dict[str, int]: ...

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self.encode_pieces(self._split_special(text)) for text in texts]

    def encode_pieces(self, pieces: list[Piece]) -> list[int]:
        ids: list[int] = []
        for part in self._parts(pieces):
            ids += [part] if isinstance(part, int) else self._plain_encode(part, first=not ids)
        return ids

    def _parts(self, pieces: list[Piece]) -> Iterator[Piece]:
        """Every added token, and the texts between them, less the blanks that those tokens take."""
        parts = [
            part for piece in pieces for part in (self._split_ordinary(piece) if isinstance(piece, str) else [piece])
        ]
        tokens = [None, *(self._added.get(part) if isinstance(part, int) else None for part in parts), None]
        for before, part, after in zip(tokens, parts, tokens[2:], strict=False):
            if isinstance(part, int):
                yield part
                continue
            text = part.lstrip() if before and before.rstrip else part
            yield text.rstrip() if after and after.lstrip else text

    def token_bytes(self, token_id: int) -> bytes:
        if token := self._added.get(token_id):
            return token.text.encode()
        return self._plain_bytes(token_id) if token_id < self._plain_size else b""

    def token_id(self, spelling: str) -> int | None:
        return self._added_ids[spelling] if spelling in self._added_ids else self._plain_id(spelling)

    def spellings(self) -> dict[str, int]:
        return self._plain_spellings() | self._added_ids

    def unused_ids(self, vocab_size: int) -> list[int]:
        return [token for token in range(self._plain_size, vocab_size) if token not in self._added]

"""Compiles a grammar for the engine, whose threads then make its masks. Only a constrained request imports this."""

import copy
import json
import threading
import time
import weakref
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from llguidance import _lib

from tailrace import _core
from tailrace.text.grammar import Grammar
from tailrace.text.vocabulary import Vocabulary

_STACK_BYTES = 512 << 20  # Address space; only what the recursion reaches becomes memory.
_TOKENS_AT_ONCE = 512  # Under a millisecond's work, after which other threads get the GIL.

_building, _starting = threading.Lock(), threading.Lock()
_indexes: weakref.WeakKeyDictionary[Vocabulary, _core.TokenIndex] = weakref.WeakKeyDictionary()


def _special(token: int) -> bytes:
    """llguidance's mark for a token that no text matches, and a name."""
    return b"\xff<[%d]>" % token


def _index(vocabulary: Vocabulary, vocab_size: int) -> _core.TokenIndex:
    with _building:
        if vocabulary not in _indexes:
            special = {*vocabulary.control_ids.values(), vocabulary.codec.unknown_id}
            parts, lengths = [], []
            for first in range(0, vocab_size, _TOKENS_AT_ONCE):
                tokens = [
                    (token not in special and vocabulary.codec.token_bytes(token)) or _special(token)
                    for token in range(first, min(first + _TOKENS_AT_ONCE, vocab_size))
                ]
                parts.append(b"".join(tokens))
                lengths += [len(token) for token in tokens]
                time.sleep(1e-5)
            end = _special(vocab_size)
            _indexes[vocabulary] = _core.TokenIndex(_lib.__file__, b"".join([*parts, end]), [*lengths, len(end)])
        return _indexes[vocabulary]


def _compile(index: _core.TokenIndex, grammar: Grammar, end_ids: list[int]) -> _core.Grammar:
    """On a thread of its own, as llguidance follows a chain of `$ref` by recursion and overflows a usual stack."""
    text = json.dumps({"grammars": [{"lark_grammar": grammar.text}]})  # A bare NUL would end it early.
    with ThreadPoolExecutor(1, "tailrace-grammar") as thread:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(_core.Grammar, index, text, grammar.field, end_ids)
            finally:
                threading.stack_size(usual)
        return compiled.result()


class TokenMasks:
    """A place in a grammar. Any number of requests may start from `compiled`."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, vocab_size: int, end_ids: Collection[int]) -> None:
        """Compiles without the GIL. `end_ids` are allowed wherever the reply is complete."""
        try:
            grammar.text.encode()
        except UnicodeError as error:
            raise _core.InvalidArgumentError(
                f"{grammar.field} holds half a surrogate pair, which is not text"
            ) from error
        self.compiled = _compile(
            _index(vocabulary, vocab_size), grammar, [token for token in end_ids if token < vocab_size]
        )

    @property
    def mask(self) -> bytes:
        """A bit for each of the model's tokens, in 32-bit words."""
        return self.compiled.mask

    def fork(self) -> "TokenMasks":
        return copy.copy(self)

    def advance(self, token: int) -> bool:
        """Whether anything may follow."""
        following = self.compiled.after(token)
        self.compiled = following or self.compiled
        return following is not None

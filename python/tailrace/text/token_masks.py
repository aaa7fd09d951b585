"""Which tokens a grammar allows next, from llguidance. Only a constrained request imports this."""

import functools
import threading
import weakref
from collections.abc import Collection

import llguidance

from tailrace._core import InvalidArgumentError
from tailrace.text.grammar import Grammar
from tailrace.text.vocabulary import Vocabulary

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MOST_ERROR_CHARACTERS = 300


class _Tokens:
    """A vocabulary as llguidance reads one. Its end token lies past the model's, as each request has its own."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._codec = vocabulary.codec
        self._special = {*vocabulary.control_ids.values(), self._codec.unknown_id, width}
        spelled = [self._codec.token_bytes(token) for token in range(width)] + [b""]
        self._special |= {token for token, spelling in enumerate(spelled) if not spelling}
        self.tokens = [b"<[%d]>" % token if token in self._special else text for token, text in enumerate(spelled)]
        self.special_token_ids = [token for token in self._special if token is not None and token <= width]
        self.eos_token_id = width

    def __call__(self, text: str) -> list[int]:
        """Spells text that the grammar forces. It must add no space and no special token, as a tokenizer may."""
        ids = self._codec.encode([text])[0]
        rest = text.encode()
        ordinary = self._special.isdisjoint(ids) and max(ids, default=0) < self.eos_token_id
        if ordinary and b"".join(map(self.tokens.__getitem__, ids)) == rest:
            return ids
        ids = []
        while piece := next((rest[:end] for end in range(min(len(rest), 32), 0, -1) if rest[:end] in self._ids), b""):
            ids.append(self._ids[piece])
            rest = rest[len(piece) :]
        return ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.tokens) if token not in self._special}


_building = threading.Lock()
_tokenizers: weakref.WeakKeyDictionary[Vocabulary, llguidance.LLTokenizer] = weakref.WeakKeyDictionary()


def _tokenizer(vocabulary: Vocabulary, width: int) -> llguidance.LLTokenizer:
    with _building:
        if vocabulary not in _tokenizers:
            _tokenizers[vocabulary] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(vocabulary, width)))
        return _tokenizers[vocabulary]


class TokenMasks:
    """Follows one reply. `mask` has a bit for each of the model's `width` tokens, in 32-bit words."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, width: int, end_ids: Collection[int]) -> None:
        """Compiles without the GIL. `end_ids` are allowed wherever the reply is complete."""
        self._field = grammar.field
        self._width = width
        self._end_ids = [token for token in end_ids if token < width]
        try:
            grammar.text.encode()
        except UnicodeError as error:
            raise InvalidArgumentError(f"{self._field} holds half a surrogate pair, which is not text") from error
        self._matcher = llguidance.LLMatcher(_tokenizer(vocabulary, width), grammar.text, log_level=0, limits=_LIMITS)
        self.mask = self._next_mask()

    def fork(self) -> "TokenMasks":
        twin = TokenMasks.__new__(TokenMasks)
        vars(twin).update(vars(self), _matcher=self._matcher.deep_copy())
        return twin

    def advance(self, token: int) -> bool:
        """Whether anything may follow."""
        self._matcher.consume_token(token)
        if self._matcher.is_error() or not self._matcher.is_stopped():
            self.mask = self._next_mask()
        return not self._matcher.is_stopped()

    def _next_mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0][:_MOST_ERROR_CHARACTERS]
            raise InvalidArgumentError(f"{self._field} cannot be enforced: {cause}")
        if self._matcher.is_accepting():
            for token in self._end_ids:
                mask[token // 8] |= 1 << token % 8
        return bytes(mask[: (self._width + 31) // 32 * 4])

"""Which tokens a grammar allows next, from llguidance. Only a constrained request imports this."""

import re
import threading
import weakref
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import llguidance

from tailrace._core import InvalidArgumentError
from tailrace.text.grammar import Grammar
from tailrace.text.vocabulary import Vocabulary

_LIMITS = llguidance.LLParserLimits(max_items_in_row=16384, verbose_errors=False)
_MOST_ERROR_CHARACTERS = 300
_STACK_BYTES = 512 << 20  # Address space; only what the recursion reaches becomes memory.


class _Tokens:
    """A vocabulary as llguidance reads one. Its end token lies past the model's, as each request has its own."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self.eos_token_id = width
        self.tokens = [*map(vocabulary.codec.token_bytes, range(width)), b""]
        special = {*vocabulary.control_ids.values(), vocabulary.codec.unknown_id}
        self.special_token_ids = [token for token, text in enumerate(self.tokens) if token in special or not text]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: str) -> list[int]:
        """llguidance encodes only text that it forces, and our grammars leave every spelling to the model."""
        return []


_building, _starting = threading.Lock(), threading.Lock()
_tokenizers: weakref.WeakKeyDictionary[Vocabulary, llguidance.LLTokenizer] = weakref.WeakKeyDictionary()


def _tokenizer(vocabulary: Vocabulary, width: int) -> llguidance.LLTokenizer:
    with _building:
        if vocabulary not in _tokenizers:
            _tokenizers[vocabulary] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(vocabulary, width)))
        return _tokenizers[vocabulary]


def _compile(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """On a thread of its own, as llguidance follows a chain of `$ref` by recursion and overflows a usual stack."""
    with ThreadPoolExecutor(1, "tailrace-grammar") as thread:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(llguidance.LLMatcher, tokenizer, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _cause(error: str) -> str:
    """Less the place in our grammar, which the caller never saw."""
    if error.startswith("NoExtension"):
        return "nothing that this model can write matches it"
    in_pattern = re.search(r"^error: (.*)", error, re.MULTILINE)
    cause = f"bad pattern: {in_pattern[1]}" if in_pattern else re.sub(r"^at \d+\(\d+\): ", "", error).partition("\n")[0]
    if "coerce_one_of" in cause:
        return "the alternatives of a oneOf may overlap; use anyOf"
    if "fuel" in cause or "TooComplex" in cause:
        return "it is too complex; simplify it"
    return cause[:_MOST_ERROR_CHARACTERS]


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
        self._matcher = _compile(_tokenizer(vocabulary, width), grammar.text)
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
            raise InvalidArgumentError(f"{self._field} cannot be enforced: {_cause(self._matcher.get_error())}")
        if self._matcher.is_accepting():
            for token in self._end_ids:
                mask[token // 8] |= 1 << token % 8
        return bytes(mask[: (self._width + 31) // 32 * 4])

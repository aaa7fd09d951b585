"""A checkpoint's tokenizer, whichever library reads it."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tailrace._core import CheckpointError, InvalidArgumentError
from tailrace.text.byte_level import cased_word_pattern, word_pattern
from tailrace.text.codec import Codec, Splitter
from tailrace.text.files import TextSettings, read_bytes, read_object, read_settings, read_text, reading
from tailrace.text.shield import BREAK, Shield, reveal
from tailrace.text.windows import UNLIMITED, Room, encode_within

_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\s")
# InternLM2's control tokens are ordinary pieces under these names; its config gives some a second spelling.
_UNUSED_TOKENS = [f"[UNUSED_TOKEN_{number}]" for number in range(147)]
# DeepSeek's tokenizers do not call these special, though they open turns.
_TURN_TOKENS = ["<｜User｜>", "<｜Assistant｜>"]
_MOST_TOKENS_FOR_A_WORD = 5


class _TokenBytes(dict[int, bytes]):
    """Filled as tokens turn up, so that start-up does not walk the vocabulary."""

    def __init__(self, codec: Codec, silent: Iterable[int] = ()) -> None:
        super().__init__(dict.fromkeys(silent, b""))
        self._codec = codec

    def __missing__(self, token_id: int) -> bytes:
        found = self[token_id] = self._codec.token_bytes(token_id)
        return found


class Vocabulary:
    def __init__(self, codec: Codec, settings: TextSettings) -> None:
        self.codec = codec
        self.settings = settings
        special = {token.text: token.id for token in codec.added_tokens if token.special}
        unmarked = ((text, codec.token_id(text)) for text in (*_UNUSED_TOKENS, *_TURN_TOKENS))
        self.control_ids = {text: token_id for text, token_id in unmarked if token_id is not None} | special
        self._controls = frozenset(self.control_ids.values())
        self._banned = self._controls - {codec.unknown_id}  # Content may well hold an unknown character.
        self._bytes = {False: _TokenBytes(codec), True: _TokenBytes(codec, silent=special.values())}
        self._word_tokens: dict[str, list[int]] = {}
        self.bos_id = self._named_id("bos_token", "<s>")
        self.eos_id = self._named_id("eos_token", "</s>")
        # Gemma's models need one, though some of their tokenizers add none.
        is_gemma = settings.add_bos is None and settings.tokenizer_class.startswith("Gemma")
        self._prefix = _edge(is_gemma or settings.add_bos, self.bos_id, codec.prefix_ids)
        self.suffix = _edge(settings.add_eos, self.eos_id, codec.suffix_ids)

    def _named_id(self, role: str, usual: str) -> int | None:
        spelling = self.settings.named_tokens.get(role)
        return self.control_ids.get(usual) if spelling is None else self.codec.token_id(spelling)

    def is_token(self, spelling: str) -> bool:
        return self.codec.token_id(spelling) is not None

    @functools.cached_property
    def shield(self) -> Shield:
        return Shield(self.control_ids)

    @functools.cached_property
    def _control_spellings(self) -> dict[int, str]:
        return {token_id: spelling for spelling, token_id in reversed(self.control_ids.items())}

    @functools.cached_property
    def _split(self) -> Splitter:
        return Splitter(self.control_ids)

    def encode(self, texts: list[str], room: Room = UNLIMITED) -> list[list[int]]:
        """Special spellings become their ids."""
        return encode_within(room, self._encode, texts)

    def encode_shielded(self, texts: list[str], room: Room = UNLIMITED) -> list[list[int]]:
        """Special spellings become their ids only outside shielded content."""
        return encode_within(room, self._encode_shielded, texts)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        try:
            for text in texts:
                if not text.isascii():
                    text.encode()
            return self.codec.encode(texts)
        except Exception as error:  # tokenizers raises plain Exception.
            raise InvalidArgumentError(f"the text cannot be tokenised: {error}") from error

    def _encode_shielded(self, texts: list[str]) -> list[list[int]]:
        parts = [text.split(BREAK) for text in texts]
        whole = iter(self._encode([reveal(part) for group in parts for part in group]))
        return [[token for part in group for token in self._checked(part, next(whole))] for group in parts]

    def _checked(self, shielded: str, ids: list[int]) -> list[int]:
        """`ids` took every spelling at face value, which is right unless content yielded a control token."""
        pieces = [reveal(piece) if isinstance(piece, str) else piece for piece in self._split(shielded)]
        wanted = [piece for piece in pieces if isinstance(piece, int)]
        if wanted == [token for token in ids if token in self._controls]:
            return ids
        ids = self.codec.encode_pieces(pieces)
        if [token for token in wanted if token in self._banned] == [token for token in ids if token in self._banned]:
            return ids
        # The model itself holds the spelling as a piece, as InternLM2's does.
        return [
            token for piece in pieces for token in (self._content_ids(piece) if isinstance(piece, str) else [piece])
        ]

    def _content_ids(self, text: str) -> list[int]:
        spellings, ids = self._control_spellings, []
        for token in self.codec.encode_pieces([text]):
            if token in self._banned:
                halves = spellings[token][:1], spellings[token][1:]
                ids += [
                    part for half in halves for part in self.codec.encode_pieces([half]) if part not in self._banned
                ]
            else:
                ids.append(token)
        return ids

    def opened(self, ids: list[int]) -> list[int]:
        """With what the tokenizer puts before a text, but never two BOS."""
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def to_bytes(self, ids: Iterable[int], skip_special: bool) -> bytes:
        return b"".join(map(self._bytes[skip_special].__getitem__, ids))

    def tokens_for_word(self, word: str) -> list[int]:
        """The tokens that contain the word, or if those are many, the ones that are the word, spaces aside."""
        if word in self.control_ids:
            return [self.control_ids[word]]
        if (known := self._word_tokens.get(word)) is not None:
            return known
        wanted, table = word.encode(errors="replace"), self._bytes[True]
        found = [token for token in range(self.codec.size) if wanted in table[token]]
        if len(found) > _MOST_TOKENS_FOR_A_WORD:
            found = [token for token in found if table[token] in (wanted, b" " + wanted)]
        if len(self._word_tokens) >= 4096:
            self._word_tokens.clear()
        self._word_tokens[word] = found
        return found


def _edge(wanted: bool | None, token_id: int | None, usual: Sequence[int]) -> list[int]:
    if wanted is None:
        return list(usual)
    return [token_id] if wanted and token_id is not None else []


def load_vocabulary(folder: Path) -> Vocabulary:
    settings = read_settings(folder)
    return Vocabulary(_load_codec(folder, settings), settings)


def _load_codec(folder: Path, settings: TextSettings) -> Codec:
    whole, model = folder / "tokenizer.json", folder / "tokenizer.model"
    words, merges = folder / "vocab.json", folder / "merges.txt"
    # These authors' own code reads tokenizer.model, whatever lies beside it.
    prefers_model = settings.tokenizer_class.startswith(("InternLM", "ChatGLM4"))
    if model.is_file() and (prefers_model or not whole.is_file()):
        with reading(model):
            return _load_model(read_bytes(model), settings)
    # The file does not say how a text is cut into words, so it serves only under the name of Kimi's class.
    if (ranks := folder / "tiktoken.model").is_file() and settings.tokenizer_class == "TikTokenTokenizer":
        from tailrace.text.tiktoken_codec import TiktokenCodec

        with reading(ranks):
            return TiktokenCodec(read_bytes(ranks), settings, cased_word_pattern())
    from tailrace.text import tokenizers_codec

    if _is_intern_s1(folder, settings):
        from tailrace.text.intern_s1_codec import InternS1Codec

        return InternS1Codec(folder, settings)
    if whole.is_file():
        with reading(whole):
            return tokenizers_codec.from_json(read_text(whole), settings)
    if words.is_file() and merges.is_file():
        with reading(merges):
            pairs = read_text(merges)
        with reading(words):
            return tokenizers_codec.from_merges(read_text(words), pairs, settings)
    raise CheckpointError(
        f"{folder} has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json with merges.txt. "
        "Copy them from the model that this one was made from"
    )


def _is_intern_s1(folder: Path, settings: TextSettings) -> bool:
    """Later families give the same name to a tokenizer with other vocabularies."""
    return settings.tokenizer_class == "InternS1Tokenizer" and (
        (folder / "tokenizer_IUPAC.model").is_file()
        or read_object(folder / "config.json", {}).get("model_type") == "interns1"
    )


def _load_model(data: bytes, settings: TextSettings) -> Codec:
    if not data:
        raise ValueError("it is empty")
    if _TIKTOKEN_LINE.match(data):
        from tailrace.text.tiktoken_codec import TiktokenCodec

        return TiktokenCodec(data, settings, word_pattern(most_digits=3))
    from tailrace.text.sentencepiece_codec import SentencePieceCodec

    return SentencePieceCodec(data, settings)

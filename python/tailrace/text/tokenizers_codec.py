"""tokenizer.json, or vocab.json with merges.txt, through the tokenizers library."""

import functools
import json
import os
import re
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tailrace._core import TailraceError
from tailrace.text.byte_level import unspell, word_pattern
from tailrace.text.codec import Codec, Piece
from tailrace.text.files import AddedToken, TextSettings
from tailrace.text.side_by_side import encode_side_by_side

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_THREADS = os.cpu_count() or 1


def _check_release() -> None:
    if not tokenizers.__version__.startswith("0."):
        raise TailraceError(
            f"tokenizers {tokenizers.__version__} is installed, and Tailrace needs a release before 1.0. "
            "Run `pip install 'tokenizers<1'`"
        )


def from_json(text: str, settings: TextSettings) -> Codec:
    _check_release()
    model = tokenizers.Tokenizer.from_str(text)
    # In transformers' classes for these families, tokenizer_config.json outranks tokenizer.json.
    is_generic = settings.tokenizer_class in ("PreTrainedTokenizerFast", "TokenizersBackend")
    if isinstance(model.normalizer, normalizers.BertNormalizer) and not is_generic:
        for name, value in settings.bert_flags.items():
            setattr(model.normalizer, name, value)
    if settings.tokenizer_class.startswith("Roberta") and isinstance(model.pre_tokenizer, pre_tokenizers.ByteLevel):
        model.pre_tokenizer.add_prefix_space = bool(settings.add_prefix_space)
    return _TokenizersCodec(model, settings)


def from_merges(vocabulary: str, merges: str, settings: TextSettings) -> Codec:
    _check_release()
    pairs = [tuple(line.split(" ")) for line in merges.split("\n") if line and not line.startswith("#version")]
    model = tokenizers.Tokenizer(models.BPE(json.loads(vocabulary), pairs))
    if settings.tokenizer_class.startswith("Qwen2"):
        words = pre_tokenizers.Split(tokenizers.Regex(word_pattern(most_digits=1)), "isolated")
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        model.normalizer = normalizers.NFC()
        model.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    else:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.add_prefix_space))
    model.decoder = decoders.ByteLevel()
    return _TokenizersCodec(model, settings)


def _library_token(token: AddedToken, text: str, special: bool) -> Any:
    return tokenizers.AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, special=special, normalized=False)


class _TokenizersCodec(Codec):
    def __init__(self, model: Any, settings: TextSettings) -> None:
        model.no_truncation()
        model.no_padding()
        self._model = model
        self._add_missing_tokens(settings)
        special = {*settings.special_texts, *(token.text for token in settings.added_tokens if token.special)}
        self.added_tokens = [
            AddedToken(token.content, token_id, token.special or token.content in special, token.lstrip, token.rstrip)
            for token_id, token in model.get_added_tokens_decoder().items()
        ]
        self._added_texts = {token.id: token.text for token in self.added_tokens}
        self.size = max(model.get_vocab_size(with_added_tokens=False), max(self._added_texts, default=0) + 1)
        unknown = "<unk>" if isinstance(model.model, models.Unigram) else getattr(model.model, "unk_token", None)
        self.unknown_id = model.token_to_id(unknown) if unknown else None
        self._encode_batch = getattr(model, "encode_batch_fast", model.encode_batch)

        probe = model.encode("a")
        text_places = [place for place, added in enumerate(probe.special_tokens_mask) if not added]
        if text_places:
            self.prefix_ids, self.suffix_ids = probe.ids[: text_places[0]], probe.ids[text_places[-1] + 1 :]

        self._decoder = model.decoder
        decoder_settings = b"" if self._decoder is None else self._decoder.__getstate__()
        self._byte_level = b'"ByteLevel"' in decoder_settings
        self._byte_fallback = b'"ByteFallback"' in decoder_settings
        self.prefixes_space = (
            self._decoder is None
            or self._decoder.decode(["\u2581a"]) == "a"
            or self._decoder.decode(["a", "a"]) == "a a"
        )

    def _add_missing_tokens(self, settings: TextSettings) -> None:
        """tokenizer_config.json may name tokens that tokenizer.json does not set apart."""
        known = {token.content for token in self._model.get_added_tokens_decoder().values()}
        missing = {token.text: token for token in settings.added_tokens if token.text not in known}
        for text in settings.special_texts:
            if text not in known and (token_id := self.token_id(text)) is not None:
                missing.setdefault(text, AddedToken(text, token_id, special=True))
        if missing:
            self._model.add_tokens([_library_token(token, token.text, token.special) for token in missing.values()])
        for token in missing.values():
            if (found := self.token_id(token.text)) != token.id:
                raise ValueError(f"{token.text} gets the id {found} here, but tokenizer_config.json says {token.id}")

    def encode(self, texts: list[str]) -> list[list[int]]:
        if len(texts) == 1:
            return [encode_side_by_side(self._encode_each, texts[0], _THREADS)]
        return self._encode_each(texts)

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode_batch(texts, add_special_tokens=False)]

    def pair_frame(self) -> tuple[list[int], list[int], list[int], bool] | None:
        count = len(self.encode(["a"])[0])
        probe = self._model.encode("a", "a")
        places = [place for place, added in enumerate(probe.special_tokens_mask) if not added]
        if not count or len(places) != 2 * count:
            return None
        ids, second = probe.ids, places[count]
        return ids[: places[0]], ids[places[count - 1] + 1 : second], ids[places[-1] + 1 :], probe.type_ids[second] > 0

    def encode_pieces(self, pieces: list[Piece]) -> list[int]:
        model, aliases, real_ids = self._aliased
        text = "".join(
            piece if isinstance(piece, str) else aliases.get(piece) or self._model.id_to_token(piece)
            for piece in pieces
        )
        return [real_ids.get(token_id, token_id) for token_id in model.encode(text, add_special_tokens=False).ids]

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, str], dict[int, int]]:
        """A copy that knows special tokens only by secret names. One pass over the whole text keeps the library's
        rules for the spaces around them, which encoding each piece alone would not."""
        model = tokenizers.Tokenizer.from_str(self._model.to_str())
        special = [token for token in self.added_tokens if token.special]
        model.add_special_tokens([_library_token(token, token.text, special=True) for token in special])
        model.encode_special_tokens = True
        secret = os.urandom(16).hex()
        aliases = {token.id: f"<{secret}:{token.id}>" for token in special}
        model.add_tokens([_library_token(token, aliases[token.id], special=False) for token in special])
        return model, aliases, {model.token_to_id(alias): token_id for token_id, alias in aliases.items()}

    def token_bytes(self, token_id: int) -> bytes:
        spelling: str | None = self._model.id_to_token(token_id)
        if spelling is None:
            return b""
        if self._decoder is None:
            return f" {spelling}".encode()
        if self._byte_level:
            return spelling.encode() if token_id in self._added_texts else unspell(spelling)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        text: str = self._decoder.decode(["a", spelling])
        return text[1:].encode()

    def token_id(self, spelling: str) -> int | None:
        token_id: int | None = self._model.token_to_id(spelling)
        return token_id

    def spellings(self) -> dict[str, int]:
        return dict(self._model.get_vocab())

    def unused_ids(self, vocab_size: int) -> list[int]:
        count = self._model.get_vocab_size(with_added_tokens=False)
        # The model's own ids have a gap only if one of them lies past their count.
        has_gaps = any(self._model.model.id_to_token(token) is not None for token in range(count, vocab_size))
        return [
            token for token in range(0 if has_gaps else count, vocab_size) if self._model.id_to_token(token) is None
        ]

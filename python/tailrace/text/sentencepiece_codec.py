"""tokenizer.model as a SentencePiece protobuf: InternLM2 and Llama 2."""

from typing import Any

import sentencepiece

from tailrace._core import InvalidArgumentError
from tailrace.text.codec import PlainCodec
from tailrace.text.files import AddedToken, TextSettings

_SPACE = "\u2581"
# Protobuf merges a repeated message, so appending this sets normalizer_spec.add_dummy_prefix to false.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


def _processor(proto: bytes) -> Any:
    """One of InternLM2's pieces is a NUL, which sentencepiece 0.2.2 refuses and later releases warn of."""
    if hasattr(sentencepiece, "set_min_log_level"):
        sentencepiece.set_min_log_level(2)
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=proto)
    except RuntimeError as error:
        if "null character" not in str(error):
            raise
        cause = f"sentencepiece {sentencepiece.__version__} refuses a piece that holds a NUL"
        raise InvalidArgumentError(f"{cause}; run `pip install --upgrade 'sentencepiece!=0.2.2'`") from error


class SentencePieceCodec(PlainCodec):
    def __init__(self, proto: bytes, settings: TextSettings) -> None:
        model = _processor(proto)
        bare = model
        if model.encode("a", out_type=str)[0].startswith(_SPACE):
            bare = _processor(proto + _NO_DUMMY_PREFIX)
        self._model = bare if settings.add_prefix_space is False else model
        self._after_token = self._model if settings.legacy else bare
        self.prefixes_space = self._model is not bare
        self.unknown_id = model.unk_id()
        self.prefix_ids = [model.bos_id()] if model.bos_id() >= 0 else []
        controls = [token_id for token_id in (model.unk_id(), model.bos_id(), model.eos_id()) if token_id >= 0]
        built_in = [AddedToken(model.id_to_piece(token_id), token_id, special=True) for token_id in controls]
        super().__init__(settings, model.get_piece_size(), built_in)

    def _plain_encode(self, text: str, first: bool) -> list[int]:
        ids: list[int] = (self._model if first else self._after_token).encode(text)
        return ids

    def _plain_bytes(self, token_id: int) -> bytes:
        piece: str = self._model.id_to_piece(token_id)
        if self._model.is_byte(token_id):
            return bytes.fromhex(piece[3:5])
        return b"" if self._model.is_control(token_id) else piece.replace(_SPACE, " ").encode()

    def _plain_id(self, spelling: str) -> int | None:
        token_id: int = self._model.piece_to_id(spelling)
        return token_id if self._model.id_to_piece(token_id) == spelling else None

    def _plain_spellings(self) -> dict[str, int]:
        return {self._model.id_to_piece(token_id): token_id for token_id in range(self._plain_size)}

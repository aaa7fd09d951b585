"""A tiktoken file, with a base64 token and its rank on each line: GLM-4's and Kimi's."""

import binascii

import tiktoken

from tailrace.text.byte_level import spell
from tailrace.text.codec import PlainCodec
from tailrace.text.files import TextSettings


class TiktokenCodec(PlainCodec):
    def __init__(self, lines: bytes, settings: TextSettings, pattern: str) -> None:
        fields = lines.split()
        self._ranks = dict(zip(map(binascii.a2b_base64, fields[::2]), map(int, fields[1::2]), strict=True))
        # tiktoken panics on a gap among the ranks or the single bytes.
        if set(self._ranks.values()) != set(range(len(self._ranks))):
            raise ValueError(f"the ranks of its {len(self._ranks)} tokens do not count up from 0")
        if missing := [byte for byte in range(256) if bytes([byte]) not in self._ranks]:
            raise ValueError(f"it has no token for the byte {missing[0]}")
        self._model = tiktoken.Encoding("checkpoint", pat_str=pattern, mergeable_ranks=self._ranks, special_tokens={})
        super().__init__(settings, len(self._ranks))

    def _plain_encode(self, text: str, first: bool) -> list[int]:
        return self._model.encode(text, disallowed_special=())

    def _plain_bytes(self, token_id: int) -> bytes:
        return self._model.decode_single_token_bytes(token_id)

    def _plain_id(self, spelling: str) -> int | None:
        return self._ranks.get(spelling.encode())

    def _plain_spellings(self) -> dict[str, int]:
        return {spell(token): rank for token, rank in self._ranks.items()}

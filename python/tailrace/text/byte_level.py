"""Conventions that byte-level BPE vocabularies share."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
# Printable bytes spell themselves; the others take the characters from U+0100 on.
_CHARACTERS = {byte: byte for byte in _PRINTABLE} | {byte: 256 + place for place, byte in enumerate(_OTHERS)}
_BYTES = {chr(character): byte for byte, character in _CHARACTERS.items()}


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTERS)


def unspell(spelling: str) -> bytes:
    try:
        return bytes(map(_BYTES.__getitem__, spelling))
    except KeyError:
        return spelling.encode()


def word_pattern(most_digits: int) -> str:
    """How Qwen2 (one digit a word) and GLM-4 (three) cut a text before merging."""
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
        rf"|\p{{N}}{{1,{most_digits}}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )

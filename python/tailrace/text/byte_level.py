"""Conventions that byte-level BPE vocabularies share."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
# Printable bytes spell themselves; the others take the characters from U+0100 on.
_CHARACTERS = {byte: byte for byte in _PRINTABLE} | {byte: 256 + place for place, byte in enumerate(_OTHERS)}
_BYTES = {chr(character): byte for byte, character in _CHARACTERS.items()}

_SUFFIX, _BEFORE_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SIGNS_AND_BLANKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTERS)


def unspell(spelling: str) -> bytes:
    try:
        return bytes(map(_BYTES.__getitem__, spelling))
    except KeyError:
        return spelling.encode()


def word_pattern(most_digits: int) -> str:
    """How Qwen2 (one digit a word) and GLM-4 (three) cut a text before merging."""
    return rf"{_SUFFIX}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}{{1,{most_digits}}}|{_SIGNS_AND_BLANKS}"


def cased_word_pattern() -> str:
    """How Kimi cuts a text: Chinese stands apart, and a capital after a small letter begins a word."""
    capital, small = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = (rf"{_BEFORE_WORD}{letters}{_SUFFIX}?" for letters in (f"{capital}*{small}+", f"{capital}+{small}*"))
    return "|".join([r"\p{Han}+", *words, r"\p{N}{1,3}", _SIGNS_AND_BLANKS])

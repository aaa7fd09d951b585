"""Marks content on its way through a template, so that only the template's own text can spell a special token.

Templates, a checkpoint's Jinja and a caller's Python alike, take strings and return a string. So the mark travels in
the string: wherever content could begin a special token, that character is replaced by its code between two Unicode
noncharacters. Ordinary text passes unchanged.
"""

import re
import sys
from collections.abc import Collection
from typing import Any

from tailrace.text.codec import any_of

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(rf"{_OPEN}(\d{{1,7}}){_CLOSE}")
# As a template leaves it that prints a dict, or JSON in ASCII.
_ESCAPED_OPEN = r"\ufdd0"
_ESCAPED = re.compile(r"\\ufdd0(\d{1,7})\\ufdd1")


def mark(name: str) -> str:
    """A text that no shielded content holds."""
    return f"{_OPEN}{name}{_CLOSE}"


# No token spans this mark.
BREAK = mark("")
# Where an image goes.
IMAGE = mark("image")


def _hide(character: str) -> str:
    return mark(str(ord(character)))


class Shield:
    def __init__(self, spellings: Collection[str]) -> None:
        first = re.escape("".join({_OPEN, *(spelling[0] for spelling in spellings)}))
        self._starts = re.compile(f"(?=[{first}])(?={_OPEN}|{any_of(spellings)}).", re.DOTALL)
        self._firsts = re.compile(f"[{first}]")
        self._beginnings = {spelling[:length] for spelling in spellings for length in range(1, len(spelling))}
        self._longest = max(map(len, self._beginnings), default=0)

    def text(self, content: str) -> str:
        content = self._starts.sub(lambda match: _hide(match[0]), content)
        content = content.replace(_ESCAPED_OPEN, _ESCAPED_OPEN.replace("u", _hide("u")))
        # A spelling may also begin here and end in the next message, once a template has trimmed both.
        end = len(content.rstrip())
        tail = max(end - self._longest, 0)
        if not self._firsts.search(content, tail, end):
            return content
        hidden = (_hide(content[at]) if content[at:end] in self._beginnings else content[at] for at in range(tail, end))
        return content[:tail] + "".join(hidden) + content[end:]

    def value(self, value: Any) -> Any:
        """Shields every string in a JSON-like value."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return [self.value(item) for item in value] if isinstance(value, (list, tuple)) else value


def reveal(text: str) -> str:
    return _HIDDEN.sub(_shown, _ESCAPED.sub(_shown, text))


def _shown(hidden: re.Match[str]) -> str:
    return chr(min(int(hidden[1]), sys.maxunicode))

"""A call's streamed input. Anthropic's clients parse it as it comes, and lose the whole reply if it is not JSON."""

import json
import re

from tailrace.text.tools import INVALID_JSON, MAX_DEPTH, arguments_object

# An escape may name a surrogate only as one of a pair.
_CHARACTERS = (
    r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*'
)
_SCALAR = r"(?:true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)(?=[ ,}\]])"
_IN_STRING = re.compile(f'{_CHARACTERS}(?P<end>")?')
_MEMBER = re.compile(f'(?P<comma>, ?)?(?:(?P<key>"{_CHARACTERS}"): ?)?(?P<value>[{{\\["]|{_SCALAR})')
_CLOSERS = {"{": "}", "[": "]"}
_MOST_HELD = 4096  # Past that, the rest waits for the call's end.


class ToolInput:
    """Passes on only what closing quotes and brackets can make JSON of, and never the last bracket before the end."""

    def __init__(self) -> None:
        self._held = ""
        self._closers: list[str] = []
        self._keys: list[str] = []
        self._is_first = True
        self._sent = 0

    def add(self, text: str) -> str:
        if len(self._held) > _MOST_HELD:
            return ""
        held, at = self._held + text, 0
        while (end := self._step(held, at)) > at:
            at = end
        self._held, self._sent = held[at:], self._sent + at
        return held[:at]

    def end(self, whole: str) -> str:
        """What remains to be sent. The arguments of a broken call are taken back, lest it run with half of them."""
        arguments = arguments_object(whole)
        if not self._sent:
            return json.dumps(arguments, ensure_ascii=False)
        if arguments != {INVALID_JSON: whole}:
            return whole[self._sent :]
        members = [*(f"{key}: null" for key in self._keys), json.dumps(arguments, ensure_ascii=False)[1:]]
        return "".join(self._closers[:0:-1]) + ", " * bool(self._keys) + ", ".join(members)

    def _step(self, text: str, at: int) -> int:
        closers = self._closers
        if not closers:
            closers += ["}"] * text.startswith("{")
            return len(closers)
        if closers[-1] == '"' and (found := _IN_STRING.match(text, at)):
            if found["end"]:
                closers.pop()
            return found.end()
        if len(closers) > 1 and text.startswith(closers[-1], at):
            closers.pop()
            self._is_first = False
            return at + 1
        found = _MEMBER.match(text, at)
        if not found or bool(found["comma"]) == self._is_first or bool(found["key"]) != (closers[-1] == "}"):
            return at
        if len(closers) >= MAX_DEPTH:
            return at
        if len(closers) == 1:
            self._keys.append(found["key"])
        value = found["value"]
        self._is_first = value in _CLOSERS
        if self._is_first or value == '"':
            closers.append(_CLOSERS.get(value, value))
        return found.end()

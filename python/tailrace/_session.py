"""A conversation that `Pipeline.chat` continues."""

import itertools
from collections.abc import Callable
from typing import Any

from tailrace._response import Response
from tailrace.text.conversation import Message
from tailrace.text.prompts import Prompt, as_messages
from tailrace.vision.reader import ImageMemory

_ids = itertools.count()


class Session:
    """`history` holds pairs of a prompt and its reply's text, and may be edited between turns."""

    def __init__(self) -> None:
        self.session_id = next(_ids)
        self.history: list[tuple[Any, str]] = []
        self.prompt: Any = None
        self.response: Response | None = None
        self._cancel: Callable[[], None] | None = None
        self._images: ImageMemory = {}

    def abort(self) -> None:
        """Ends the reply under way, if any, with `finish_reason='abort'`."""
        if cancel := self._cancel:
            cancel()

    def close(self) -> None:
        """Aborts, and forgets the conversation."""
        self.abort()
        self.history, self.prompt, self.response, self._images = [], None, None, {}

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        turns = (f"USER:\n{prompt}\nASSISTANT:\n{reply}" for prompt, reply in self.history)
        return "\n".join(turns) or f"Session(session_id={self.session_id})"

    def _record(self, gained: Response) -> Response:
        whole = self.response = (self.response or Response("", 0, 0)).extend(gained)
        return whole

    def _conversation(self, prompt: Prompt) -> Prompt:
        if not self.history:
            return prompt
        messages: list[Message] = []
        for earlier, reply in self.history:
            messages += [*as_messages(earlier), {"role": "assistant", "content": reply}]
        return messages + as_messages(prompt)

"""The conversations that the interactive route keeps, and the ids of those that it has had to give up."""

import collections
import dataclasses
import time
from typing import Any

from starlette.requests import Request

from tailrace._http import limits
from tailrace._http.errors import HttpError

SESSION_PATH = "/v1/chat/interactive/session"
EXPIRED_IDS = 2**20
SessionKey = tuple[str, int]  # The owner and the session's id.


@dataclasses.dataclass
class History:
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tokens: int = 0
    size: int = 0
    used: float = dataclasses.field(default_factory=time.monotonic)


def asked_id(request: Request) -> int:
    try:
        return int(request.query_params.get("id", ""))
    except ValueError:
        raise HttpError("give the session's id as ?id=N", "id") from None


def session_lost(cause: str) -> HttpError:
    message = f"this session's history is gone, as {cause}; end it with interactive_mode false, or use a new session_id"
    return HttpError(message, "session_id", 410, "session_lost")


class Sessions:
    """Least recently used first."""

    def __init__(self) -> None:
        self._histories: collections.OrderedDict[SessionKey, History] = collections.OrderedDict()
        self._expired: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._size = 0

    def find(self, key: SessionKey) -> History | None:
        oldest = time.monotonic() - limits.SESSION_IDLE_SECONDS
        while self._histories and next(iter(self._histories.values())).used < oldest:
            self.forget(idle := next(iter(self._histories)))
            self._expired[_mark(idle)] = None
            if len(self._expired) > EXPIRED_IDS:
                self._expired.popitem(last=False)
        return self._histories.get(key)

    def knows(self, key: SessionKey) -> bool:
        """Whether it has begun and not been ended, though it may have expired."""
        return self.find(key) is not None or _mark(key) in self._expired

    def knows_any(self) -> bool:
        return bool(self._histories or self._expired)

    def check_room(self, key: SessionKey, size: int) -> None:
        full = key not in self._histories and len(self._histories) >= limits.SESSIONS
        if full or self._size + size > limits.ALL_SESSIONS_BYTES:
            raise HttpError(
                f"the server keeps at most {limits.SESSIONS} sessions, in {limits.ALL_SESSIONS_BYTES >> 20} MiB; end "
                "one with interactive_mode false",
                "session_id",
                429,
            )

    def keep(self, key: SessionKey, history: History) -> None:
        self.forget(key)
        self._histories[key] = history
        self._size += history.size

    def forget(self, key: SessionKey) -> None:
        self._size -= self._histories.pop(key, History()).size
        self._expired.pop(_mark(key), None)


def _mark(key: SessionKey) -> int:
    """Small, whatever the id. Of text, as an integer's hash is a remainder that two ids may share."""
    return hash(f"{key[0]}{key[1]:x}")

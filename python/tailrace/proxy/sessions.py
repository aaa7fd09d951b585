"""Which node holds each interactive session. A next turn goes there or fails, and never starts afresh elsewhere."""

import collections
import contextlib
import hashlib
import json
import os
from pathlib import Path

from tailrace._log import logger

MOST_SESSIONS = 2**18
# In place of a node's address: the caller ended the session, but its node could not be told.
ENDED = ""
_SPARE_LINES = 4096


def session_name(caller: str, session_id: int) -> str:
    return hashlib.blake2b(f"{caller} {session_id:x}".encode(), digest_size=12).hexdigest()


class Keepers:
    """By address, so that a node keeps its sessions when it is added again."""

    def __init__(self) -> None:
        # Whether sessions may have begun under an earlier proxy, of which this one has no record.
        self.has_forgotten = False
        self._urls: collections.OrderedDict[str, str] = collections.OrderedDict()
        self._path: Path | None = None
        self._lines = 0

    def keep_in(self, path: Path) -> None:
        """Reads the file, and from then on adds a JSON line to it whenever a session begins or ends."""
        try:
            lines = path.read_bytes().splitlines()
        except FileNotFoundError:
            lines = []
        except OSError as error:
            logger.warning("%s cannot be read, so the nodes will be asked for their sessions: %s", path, error)
            self.has_forgotten = True
            return
        for line in lines:
            try:
                name, url = json.loads(line)
                self.note(str(name), None if url is None else str(url))
            except (ValueError, TypeError, RecursionError):
                self.has_forgotten = True
        self._path = path
        if lines:
            self._store(None)

    def url(self, name: str) -> str | None:
        return self._urls.get(name)

    def note(self, name: str, url: str | None) -> None:
        """None for a session that has ended."""
        earlier = self._urls.pop(name, None)
        if url is not None:
            self._urls[name] = url
        if len(self._urls) > MOST_SESSIONS:
            self._urls.popitem(last=False)
        if url != earlier:
            self._store((name, url) if self._lines < 2 * len(self._urls) + _SPARE_LINES else None)

    def _store(self, change: tuple[str, str | None] | None) -> None:
        """With no change, the file is written afresh."""
        if (path := self._path) is None:
            return
        entries = [change] if change else list(self._urls.items())
        target = path if change else path.with_suffix(f".{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(f"{json.dumps(entry)}\n" for entry in entries)
            if not change:
                target.replace(path)
        except OSError as error:
            logger.warning("after a restart the nodes will be asked for their sessions, as %s: %s", path, error)
            self._path = None
            with contextlib.suppress(OSError):  # What it says may soon be untrue.
                path.unlink()
        self._lines = self._lines + 1 if change else len(entries)

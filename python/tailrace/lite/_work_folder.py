"""The folder that gets the result. Work stays in a subfolder until it has been checked, and then moves up."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._log import notice

# The record also tells an earlier result's files from a user's own.
RECORD = "tailrace_quantization.json"
_UNFINISHED = "unfinished-quantisation"
_CONFIG = "config.json"


def read_json(path: Path) -> Any:
    """None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with path.open("w") as file:
        print(json.dumps(value, indent=indent), file=file, flush=True)
        os.fsync(file.fileno())


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unfinished = path / _UNFINISHED
        self.draft = self.unfinished / "draft"
        self._checked = self.unfinished / "checked"

    def check(self, source: Path, needed_bytes: int) -> None:
        """Changes nothing."""
        with self._explained():
            if self.path.exists() and self.path.samefile(source):
                raise InvalidArgumentError(f"the work folder {self.path} is the model itself; name a new --work-dir")
            if self.path.exists() and (others := sorted(self._listed() - self._earlier_files() - {_UNFINISHED})):
                more = f" and {len(others) - 1} more" * (len(others) > 1)
                raise InvalidArgumentError(
                    f"the work folder {self.path} holds {others[0]}{more}, which the quantiser did not write; name a "
                    "new or empty --work-dir"
                )
            nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
            free = shutil.disk_usage(nearest).free + sum(file.stat().st_size for file in self.draft.glob("*"))
        if free < needed_bytes:
            raise TailraceError(
                f"the result takes {needed_bytes / 1e6:,.0f} MB, but the disk of {self.path} has {free / 1e6:,.0f} MB "
                "free; make room, or name a --work-dir on another disk"
            )

    @contextlib.contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Keeps other runs out. The draft keeps what an interrupted run with the same `identity` left."""
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                self._lock(descriptor)
                if self._checked.exists():
                    self._move_up()
                self._prepare(identity)
                yield
            finally:
                os.close(descriptor)

    def publish(self, record: dict[str, Any]) -> None:
        """Replaces any earlier result with the draft."""
        write_json(self.draft / RECORD, record | {"files": sorted({RECORD, *os.listdir(self.draft)})})  # noqa: PTH208
        self.draft.rename(self._checked)
        try:
            self._move_up()
        except KeyboardInterrupt:
            self._move_up()
            raise

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TailraceError(f"another run is writing to {self.path}; wait, or name another --work-dir") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _prepare(self, identity: dict[str, Any]) -> None:
        path = self.unfinished / "identity.json"
        if self.unfinished.exists() and read_json(path) != identity:
            notice(f"the unfinished run in {self.path} had another model or other settings, so this one starts afresh")
            path.unlink(missing_ok=True)
            shutil.rmtree(self.unfinished)
        self.draft.mkdir(parents=True, exist_ok=True)
        for left in (*self.draft.glob("*.part"), self.draft / _CONFIG):
            left.unlink(missing_ok=True)
        if not path.exists():
            write_json(path, identity)

    def _move_up(self) -> None:
        """May be cut short anywhere and run again. While the files are mixed, there is no config to load them by."""
        if (self._checked / RECORD).exists():
            for name in sorted(self._listed() & self._earlier_files() - {RECORD}, key=lambda name: name != _CONFIG):
                (self.path / name).unlink()
            (self._checked / RECORD).replace(self.path / RECORD)
        for file in sorted(self._checked.glob("*"), key=lambda file: file.name == _CONFIG):
            file.replace(self.path / file.name)
        shutil.rmtree(self.unfinished, ignore_errors=True)

    def _listed(self) -> set[str]:
        return {file.name for file in self.path.iterdir() if not file.name.startswith((".", "lost+found"))}

    def _earlier_files(self) -> set[str]:
        record = read_json(self.path / RECORD)
        files = record.get("files") if isinstance(record, dict) else None
        return set(map(str, files)) if isinstance(files, list) else set()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TailraceError(
                f"{error.filename or self.path} cannot be used: {error.strerror}; mend that, or name another --work-dir"
            ) from error

"""The folder that gets the result. Work stays in a subfolder until it has been checked, and then moves up."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._log import notice

# The record also tells an earlier result's files from a user's own.
RECORD = "tailrace_quantization.json"
_UNFINISHED = "unfinished-quantisation"
_CONFIG = "config.json"
_TEMPLATES = "additional_chat_templates"
_OVERWRITE = "add --overwrite (overwrite=True in Python)"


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


def some_of(names: Collection[str], most: int = 1) -> str:
    shown = [name if name.isprintable() else ascii(name) for name in sorted(names)[:most]]
    return ", ".join(shown) + f" and {len(names) - most} more" * (len(names) > most)


def _files_under(folder: Path) -> set[str]:
    """Bar hidden ones and unfinished work. Folders count by their files, unless no result has such a folder."""
    names = {file.name for file in folder.iterdir() if not file.name.startswith((".", "lost+found"))} - {_UNFINISHED}
    if (inner := folder / _TEMPLATES).is_dir() and not inner.is_symlink():
        return names - {_TEMPLATES} | {f"{_TEMPLATES}/{name}" for name in _files_under(inner)}
    return names


class WorkFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self._overwrite = overwrite
        self.unfinished = path / _UNFINISHED
        self.draft = self.unfinished / "draft"
        self._checked = self.unfinished / "checked"
        self._identity = self.unfinished / "identity.json"

    def check(self, source: Path, dataset: Path | None, needed_bytes: int) -> None:
        """Changes nothing."""
        with self._explained():
            if self.path.exists() and self.path.samefile(source):
                raise InvalidArgumentError(f"the work folder {self.path} is the model itself; name a new --work-dir")
            if dataset and dataset.is_file() and dataset.resolve().parent == self.path.resolve():
                raise InvalidArgumentError(f"the work folder {self.path} holds {dataset.name}; name a new --work-dir")
            if self.path.exists():
                self._check_others(_files_under(self.path))
                if not self._checked.exists():
                    self._check_finished()
            nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
            free = shutil.disk_usage(nearest).free + sum(file.stat().st_size for file in self.draft.glob("*"))
        if free < needed_bytes:
            raise TailraceError(
                f"the result takes {needed_bytes / 1e6:,.0f} MB, but the disk of {self.path} has {free / 1e6:,.0f} MB "
                "free; make room, or name a --work-dir on another disk"
            )

    @contextlib.contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[bool]:
        """Keeps other runs out. The draft keeps what an interrupted run with the same `identity` left.

        Gives True if that run had passed its check, and so is now finished.
        """
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                self._lock(descriptor)
                finished = self._checked.exists() and read_json(self._identity) == identity
                if self._checked.exists():
                    self._move_up()
                if not finished:
                    self._check_finished()
                    self._prepare(identity)
                yield finished
            finally:
                os.close(descriptor)

    def earlier_record(self) -> dict[str, Any] | None:
        """Of the finished result that the folder holds. A record whose weights were moved away stands for none."""
        if not any(name.endswith(".safetensors") for name in _files_under(self.path) & self._earlier_files()):
            return None
        return dict(read_json(self.path / RECORD))

    def publish(self, record: dict[str, Any]) -> None:
        """Replaces any earlier result with the draft."""
        files, present = _files_under(self.draft) | {RECORD}, _files_under(self.path)
        # The run may have taken hours.
        self._check_others(present & files)
        self._check_finished()
        if self.earlier_record() is not None:
            notice(f"replacing the earlier result in {self.path}")
        if gone := {name for name in present & self._earlier_files() - files if not name.endswith(".safetensors")}:
            notice(f"these files of the earlier result are removed: {some_of(gone, 30)}")
        write_json(self.draft / RECORD, record | {"files": sorted(files)})
        self.draft.rename(self._checked)
        try:
            self._move_up()
        except KeyboardInterrupt:
            self._move_up()
            raise

    def _check_others(self, names: set[str]) -> None:
        if others := names - self._earlier_files():
            raise InvalidArgumentError(
                f"the work folder {self.path} holds {some_of(others)}, which the quantiser did not write; move that "
                "away, or name a new or empty --work-dir"
            )

    def _check_finished(self) -> None:
        if not self._overwrite and self.earlier_record() is not None:
            raise InvalidArgumentError(
                f"the work folder {self.path} holds a finished result; name another --work-dir, or {_OVERWRITE} to "
                "replace it"
            )

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TailraceError(f"another run is writing to {self.path}; wait, or name another --work-dir") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _prepare(self, identity: dict[str, Any]) -> None:
        if self.unfinished.exists() and (earlier := read_json(self._identity)) != identity:
            if not self._overwrite and any(self.draft.glob("*.safetensors")) and _of_another_model(earlier, identity):
                raise InvalidArgumentError(
                    f"the work folder {self.path} holds the unfinished work on another model, which its own command "
                    f"would resume; name another --work-dir, or {_OVERWRITE} to discard it"
                )
            notice(f"the unfinished run in {self.path} had another model or other settings, so this one starts afresh")
            self._identity.unlink(missing_ok=True)
            shutil.rmtree(self.unfinished)
        self.draft.mkdir(parents=True, exist_ok=True)
        for name in _files_under(self.draft):
            if not name.endswith(".safetensors"):
                (self.draft / name).unlink()
        if not self._identity.exists():
            write_json(self._identity, identity)

    def _move_up(self) -> None:
        """May be cut short anywhere and run again. While the files are mixed, there is no config to load them by."""
        if (self._checked / RECORD).exists():
            earlier = _files_under(self.path) & self._earlier_files() - {RECORD}
            for name in sorted(earlier, key=lambda name: name != _CONFIG):
                (self.path / name).unlink()
            with contextlib.suppress(OSError):
                (self.path / _TEMPLATES).rmdir()
            (self._checked / RECORD).replace(self.path / RECORD)
        names = _files_under(self._checked) if self._checked.exists() else set()
        for name in sorted(names, key=lambda name: name == _CONFIG):
            (self.path / name).parent.mkdir(exist_ok=True)
            (self._checked / name).replace(self.path / name)
        shutil.rmtree(self.unfinished, ignore_errors=True)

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


def _of_another_model(earlier: Any, identity: dict[str, Any]) -> bool:
    """By the source's paths alone: if its files have changed, the earlier run cannot be resumed anyway."""
    if not isinstance(earlier, dict):
        return False
    own, other = ({path for path, *_ in each.get("source", ())} for each in (identity, earlier))
    return bool(other - own) and all(map(os.path.exists, other))

"""The files that a request gives the engine. The engine reads a temporary folder that holds nothing else."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from tailrace._core import CheckpointError
from tailrace._http import limits
from tailrace._http.errors import HttpError

_PREFIX = "tailrace-weights-"
_SETTINGS = ("adapter_config.json", "model.safetensors.index.json")
SAFETENSORS_ADVICE = "save_pretrained or safetensors.torch.save_file writes them"


@contextlib.contextmanager
def _known_as(folder: Path, name: str) -> Iterator[Path]:
    """The caller has never heard of the temporary folder."""
    try:
        yield folder
    except CheckpointError as error:
        raise HttpError(str(error).replace(str(folder), name)) from None


def _resolved(path: str | Path, allowed: Sequence[str], field: str, subject: str) -> Path:
    """Refuses before anything is opened, so that the answer does not tell which files exist."""
    if not allowed:
        raise HttpError("this server may read no folder; start it with --allowed-weight-folders", field, 403)
    with contextlib.suppress(ValueError):
        real = Path(os.path.realpath(path))
        if any(real.is_relative_to(os.path.realpath(top)) for top in allowed):
            return real
    where = "outside --allowed-weight-folders; name a folder under those, and not a Hub id"
    raise HttpError(f"{subject} lies {where}", field, 403)


@contextlib.contextmanager
def allowed_files(path: str, allowed: Sequence[str], field: str) -> Iterator[Path]:
    """Gives a folder of links to the safetensors in `path` and to their settings, so that no pickle is ever opened."""
    folder = _resolved(path, allowed, field, "it")
    try:
        names = [each.name for each in folder.iterdir() if not each.name.startswith(".")]
    except OSError as error:
        raise HttpError(f"it cannot be read as a folder: {error.strerror}", field) from None
    weights = [name for name in names if name.endswith(".safetensors")]
    if not weights:
        raise HttpError(f"it has no .safetensors file, and no request may name a pickle; {SAFETENSORS_ADVICE}", field)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as staged:
        for name in (*weights, *(name for name in _SETTINGS if name in names)):
            Path(staged, name).symlink_to(_resolved(folder / name, allowed, field, f"the target of its {name!r}"))
        with _known_as(Path(staged), path) as known:
            yield known


def most_upload_bytes(model_folder: Path) -> int:
    files = [each for each in model_folder.iterdir() if each.suffix in (".safetensors", ".bin") and each.is_file()]
    return limits.UPLOAD_MODELS * sum(each.stat().st_size for each in files) + limits.UPLOAD_HEADER_BYTES


class Upload:
    """A body of safetensors, on disk until `close`. Every call blocks."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix=_PREFIX)
        self._file: BinaryIO = Path(self._folder.name, "model.safetensors").open("wb")  # noqa: SIM115

    def write(self, parts: list[bytes]) -> None:
        self._file.writelines(parts)
        self._file.flush()

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with _known_as(Path(self._folder.name, "model.safetensors"), "the body") as file:
            yield file.parent

    def close(self) -> None:
        with contextlib.suppress(OSError):  # What a full disk left unwritten.
            self._file.close()
        self._folder.cleanup()

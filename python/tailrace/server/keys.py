"""Where API keys come from: a flag, a file or the environment. No message here quotes a key."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tailrace._core import InvalidArgumentError
from tailrace.text.files import decode_text

VARIABLE = "TAILRACE_API_KEYS"
_MOST_FILE_BYTES = 2**24
_COMMENT = re.compile(r"(^|\s)#.*")
# Anything looser would make keys of the names and quotes in a table, a list or a .env file.
_BARE_KEY = re.compile(r"(?![A-Z_]+=[^=])(?:(?![\"',;\[\]{}])[!-~])+")


def find_keys(given: Sequence[str] | str | None, file: str | os.PathLike[str] | None) -> list[str] | None:
    """Those given and those in the file; with neither, those in the environment.

    A source that holds no key is an error, as it would leave open a server that was meant to be closed.
    """
    keys = [key.strip() for key in given.split(",")] if isinstance(given, str) else given or []
    if not isinstance(keys, (list, tuple)) or not all(isinstance(key, str) and _fits_a_header(key) for key in keys):
        raise InvalidArgumentError(
            "each API key must be a string that is not empty, with no control character and no space at either end"
        )
    if file is not None:
        return [*keys, *_read(Path(os.path.expanduser(file)))]
    if keys or VARIABLE not in os.environ:
        return list(keys) or None
    keys = os.environ[VARIABLE].replace(",", " ").split()
    if not keys or not all(map(_BARE_KEY.fullmatch, keys)):
        raise InvalidArgumentError(f"{VARIABLE} must hold keys between commas, with no quotes or brackets, or be unset")
    return keys


def _fits_a_header(key: str) -> bool:
    return key != "" and key == key.strip() and not re.search(r"[\x00-\x1f\x7f]", key)


def _read(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:  # It may be a pipe.
            data = file.read(_MOST_FILE_BYTES + 1)
        if len(data) > _MOST_FILE_BYTES:
            raise ValueError(f"it is longer than {_MOST_FILE_BYTES >> 20} MiB")
        lines = [_COMMENT.sub("", line.lstrip("\ufeff")).strip() for line in decode_text(data).split("\n")]
        for number, line in enumerate(lines, 1):
            if line and not _BARE_KEY.fullmatch(line):
                raise ValueError(f"line {number} is not one key alone, in ASCII, with no name, space, comma or quote")
        if not any(lines):
            raise ValueError("it holds no key")
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot take API keys from {path}: {error}. Write one key on each line") from None
    return list(filter(None, lines))


def hide_from_ps(keys: Sequence[str]) -> None:
    """Overwrites them in the command line that Linux shows to every user, and that Ray reports to its cluster."""
    secrets = set(map(os.fsencode, keys))
    if not secrets:
        return
    with contextlib.suppress(OSError, ValueError, IndexError):
        import ctypes

        # Fields 48 and 49 of proc_pid_stat(5). The second field, the program's name, may hold anything.
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
        line = Path("/proc/self/cmdline").read_bytes()
        if end - start != len(line):
            return
        after_flag = False
        for word in line.split(b"\0"):
            value = word
            if word.startswith(b"--"):
                after_flag, value = word.startswith(b"--ap"), word.partition(b"=")[2]
            start += len(word) + 1
            if after_flag and value in secrets:
                ctypes.memset(start - 1 - len(value), ord("*"), len(value))

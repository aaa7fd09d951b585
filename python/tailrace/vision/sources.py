"""From where an image or a video is to its file's bytes, as far as the caller is allowed."""

import base64
import dataclasses
import os
import re
import stat
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from tailrace._core import InvalidArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | Image"

Medium: TypeAlias = Literal["image", "video"]

MOST_BYTES = 64 * 2**20
MOST_VIDEO_BYTES = 512 * 2**20
_USUAL_TYPES = {"image": "image/png", "video": "video/mp4"}
_SCHEME = re.compile(r"\s*(data(?=:)|[a-z][a-z0-9+.-]*(?=://))", re.IGNORECASE)
# A browser's recording has commas in its type: video/webm;codecs=vp8,opus.
_DATA_HEADER = re.compile(r".*?;base64\s*,", re.IGNORECASE | re.DOTALL)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


class ImageError(InvalidArgumentError):
    pass


@dataclasses.dataclass(frozen=True)
class ImagePolicy:
    """Where a prompt's images may come from. The default suits strangers: data URLs and public hosts."""

    trusted: bool = False  # Any file, and hosts at any address.
    domains: Sequence[str] = ()  # If there are any, the only hosts allowed, whatever their addresses.
    folders: Sequence[str | os.PathLike[str]] = ()  # Files under these may be read.
    medium: Medium = "image"  # It decides only the limit on bytes, and the words of errors.


def describe(source: object) -> str:
    """For messages, which get logged: without a URL's password or query, or the data itself."""
    if not isinstance(source, (str, os.PathLike)):
        return "the given bytes" if isinstance(source, bytes) else "the given image"
    text = os.fsdecode(source)
    if _scheme(text) == "data":
        return "the data URL"
    if _scheme(text):
        text = re.sub(r"(?<=://)[^/]*@", "", text, count=1).partition("?")[0]
    return ascii(text[:200])[1:-1] if not text.isprintable() else text[:200] or "an empty string"


def check_size(size: int, medium: Medium) -> None:
    most, remedy = (MOST_BYTES, "save it as JPEG") if medium == "image" else (MOST_VIDEO_BYTES, "send a part of it")
    if size > most:
        raise ImageError(f"it is past the limit of {most:,} bytes; shrink it or {remedy}")


def read(source: str | os.PathLike[str] | bytes, policy: ImagePolicy) -> bytes:
    if isinstance(source, bytes):
        check_size(len(source), policy.medium)
        return source
    text = os.fsdecode(source)
    scheme = _scheme(text) if isinstance(source, str) else ""
    if scheme == "data":
        return _read_data_url(text, policy.medium)
    if scheme in ("http", "https"):
        from tailrace.vision.download import download

        return download(text.strip(), policy)
    if scheme == "file":
        text = urllib.parse.unquote(text.strip()[len("file://") :].removeprefix("localhost"))
    elif scheme:
        raise ImageError(f"{scheme}:// cannot be fetched; give an http, https or data URL")
    try:
        return _read_file(text, policy)
    except ImageError:
        raise
    except (OSError, ValueError) as error:
        hint = f"; base64 needs the prefix data:{_USUAL_TYPES[policy.medium]};base64," if len(text) > 255 else ""
        raise ImageError(f"the file cannot be read: {getattr(error, 'strerror', error)}{hint}") from error


def decode_base64(text: str, medium: Medium = "image") -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are all common."""
    letters = text.translate(_URL_SAFE)
    check_size(len(letters) * 3 // 4, medium)
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError as error:
        raise ImageError(f"its base64 is not valid ({error}); encode the whole file again") from error


def _scheme(text: str) -> str:
    found = _SCHEME.match(text[:64])
    return found[1].lower() if found else ""


def _read_data_url(url: str, medium: Medium) -> bytes:
    if not (header := _DATA_HEADER.match(url[:1024])):
        raise ImageError(f"it must have the form data:{_USUAL_TYPES[medium]};base64,DATA")
    return decode_base64(urllib.parse.unquote(url[header.end() :]), medium)


def _read_file(name: str, policy: ImagePolicy) -> bytes:
    path = os.path.realpath(os.path.expanduser(name) if policy.trusted else name)
    # Refused before it is opened, so that the answer does not tell which files exist.
    if not policy.trusted and not any(Path(path).is_relative_to(os.path.realpath(top)) for top in policy.folders):
        raise ImageError("it is not in a folder that this server may read; send a data URL or a public http URL")
    # Opening a named pipe would otherwise wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError(f"it is not a regular file; name the {policy.medium}'s own file")
        check_size(status.st_size, policy.medium)
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)

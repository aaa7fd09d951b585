"""One commit of a repository on the Hugging Face Hub, or on a mirror, which may serve files but not list them."""

import contextlib
import fnmatch
import glob
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tailrace._core import CheckpointError

_DOWNLOADS_AT_ONCE = 8


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """A `*` stays within one folder."""
    return sorted(
        name
        for name in names
        if any(name.count("/") == each.count("/") and fnmatch.fnmatchcase(name, each) for each in patterns)
    )


class Snapshot:
    def __init__(self, name: str, anchors: Sequence[str], cache: str | None, revision: str | None) -> None:
        """The repository must have one of the `anchors`, which tells the commit. The cache serves if no hub does."""
        self._name, self._cache, self._revision = name, cache, revision
        self.unreachable = ""  # Why the cache serves alone.
        with self._explained(anchors[0]):
            try:
                self.folder = self._current_folder(anchors)
            except Exception as error:
                if not (folder := next(filter(None, map(self._cached_folder, anchors)), None)):
                    raise
                self.folder, self.unreachable = folder, _cause(error)
        self._listing = self._list()

    def fetch(self, patterns: Sequence[str]) -> list[str]:
        """The files that match, now in `folder`. Without a listing, only whole names and cached files can be found."""
        if self._listing is not None:
            names = matching(self._listing, patterns)
        else:
            names = sorted({*matching(self._cached_files(), patterns), *(p for p in patterns if not glob.has_magic(p))})
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "tailrace-download")
        try:
            return [name for name, found in zip(names, pool.map(self._fetch_file, names), strict=True) if found]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def lacking(self, what: str) -> CheckpointError:
        if self.unreachable:
            return CheckpointError(
                f"the download of {self._name} is unfinished: {self.folder} lacks {what}, and the hub cannot be asked "
                f"({self.unreachable}). Run this again where it can, and the download goes on"
            )
        unlisted = "; this hub lists no files, so other names cannot be found" * (self._listing is None)
        return CheckpointError(f"{self._name} on the hub lacks {what}{unlisted}. Use another release, or a folder")

    def _current_folder(self, anchors: Sequence[str]) -> Path:
        import huggingface_hub as hub
        from huggingface_hub import constants

        anchor, *others = anchors
        url = hub.hf_hub_url(self._name, anchor, revision=self._revision)
        try:
            commit = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
        except Exception as error:
            if others and _status(error) == 404:
                return self._current_folder(others)
            raise
        folder = self._cached_folder(anchor)
        return folder if folder and folder.name == commit else self._download(anchor, self._revision).parent

    def _cached_folder(self, anchor: str) -> Path | None:
        found = self._in_cache(anchor, self._revision)
        return Path(found).parent if isinstance(found, str) else None

    def _in_cache(self, file: str, revision: str | None) -> Any:
        """Its path; or None if the cache knows nothing of it; or a mark that the hub has no such file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._name, file, cache_dir=self._cache, revision=revision)

    def _cached_files(self) -> list[str]:
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]

    def _list(self) -> list[str] | None:
        if self.unreachable:
            return self._cached_files()
        from huggingface_hub import HfApi, constants

        with contextlib.suppress(Exception):  # Whatever a mirror says here, it may still serve the files.
            found = HfApi().model_info(self._name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if found.sha == self.folder.name:
                return [file.rfilename for file in found.siblings or ()] or None
        return None

    def _fetch_file(self, file: str) -> bool:
        if (self.folder / file).is_file():
            return True
        with self._explained(file):
            if self._listing is None and self._in_cache(file, self.folder.name) is not None:
                return False
            try:
                self._download(file, self.folder.name)
            except Exception as error:
                # Any other failure may hide a file that changes the answers, such as the chat template.
                if self._listing is None and _status(error) == 404:
                    return False
                raise
        return True

    def _download(self, file: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self._name, file, cache_dir=self._cache, revision=revision))

    @contextlib.contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client's exceptions differ from release to release.
            raise CheckpointError(self._explanation(file, error)) from error

    def _explanation(self, file: str, error: Exception) -> str:
        name, status = self._name, _status(error)
        code = getattr(_response(error), "headers", {}).get("X-Error-Code")
        if code == "GatedRepo":
            return f"{name} is gated. Accept its terms on its page at the hub, and set HF_TOKEN to your access token"
        if code == "RevisionNotFound":
            return f"{name} has no revision {self._revision or 'main'!r}; name one of its branches, tags or commits"
        if hasattr(self, "folder"):
            return (
                f"the download of {name} is unfinished: {file} could not be fetched ({_cause(error)}). Run this again, "
                "and it goes on"
            )
        if code == "EntryNotFound":
            return f"{name} on the hub has no {file}. Name a release in transformers' layout, not GGUF or another kind"
        if status in (401, 403, 404):
            return (
                f"there is no folder {name}, and the hub answers {status} for its {file}. Check the name and the "
                "revision; a private or gated model needs your access token in HF_TOKEN"
            )
        return (
            f"there is no folder {name}, the cache lacks it, and it could not be fetched ({_cause(error)}). Check the "
            "name and the network, and HF_ENDPOINT and HF_HUB_OFFLINE if they are set"
        )


def _response(error: BaseException | None) -> Any:
    """The hub's answer, which the client may have wrapped in an error about its cache."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _status(error: Exception) -> int | None:
    return getattr(_response(error), "status_code", None)


def _cause(error: Exception) -> str:
    if (status := _status(error)) is not None:
        return f"the hub answered {status}"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__

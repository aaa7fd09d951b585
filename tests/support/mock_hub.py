"""A stand-in for the Hugging Face Hub or a mirror of it, on loopback.

By hand, with no listing: PYTHONPATH=tests python -m support.mock_hub OWNER/NAME FOLDER
"""

import contextlib
import hashlib
import json
import os
import sys
import threading
import urllib.parse
from pathlib import Path

from support.mock_servers import serving

_MOST_BYTES_SENT = 2**20


def _files(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def _tag(path):
    return hashlib.sha256(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}".encode()).hexdigest()


@contextlib.contextmanager
def mock_hub(name, folder, cache, *, lists=True, codes=True, links=False):
    """Serves the folder as the model `name`, to a process with the server's `environment`.

    Without `lists` it serves only files, and without `codes` its errors are bare statuses, as some mirrors' are. With
    `links`, large files are linked into the cache beforehand, where the client finds them if it asks for them.
    A test may set the server's `commit`, `token` (the model is then gated) and `faults` (a status, or "cut", by file).
    """
    for path in _files(folder).values():
        if links and path.stat().st_size > _MOST_BYTES_SENT:
            (blobs := cache / f"models--{name.replace('/', '--')}" / "blobs").mkdir(parents=True, exist_ok=True)
            (blobs / _tag(path)).hardlink_to(path)

    def answer(request):
        def refuse(status, code, **headers):
            request.reply(status=status, **{"X_Error_Code": code, **headers} if codes else {})

        path, files = urllib.parse.unquote(request.path.partition("?")[0]), _files(folder)
        revision, _, file = path.removeprefix(f"/{name}/resolve/").partition("/")
        if lists and path.startswith(f"/api/models/{name}"):
            siblings = [{"rfilename": file} for file in files]
            counts = {"private": False, "downloads": 0, "likes": 0, "tags": []}
            request.reply(json.dumps({"id": name, "sha": server.commit, "siblings": siblings, **counts}).encode())
        elif path.startswith("/api/"):
            request.reply(status=404)
        elif not path.startswith(f"/{name}/resolve/"):
            refuse(401 if codes else 404, "RepoNotFound")
        elif server.token and request.headers["Authorization"] != f"Bearer {server.token}":
            refuse(401, "GatedRepo")
        elif revision not in ("main", server.commit):
            refuse(404, "RevisionNotFound")
        elif file not in files:
            refuse(404, "EntryNotFound", X_Repo_Commit=server.commit)
        elif isinstance(fault := server.faults.get(file), int):
            request.reply(status=fault)
        else:
            body = files[file].read_bytes()[: 9 if fault else None] if request.command == "GET" else b""
            size = len(body) if request.command == "GET" else files[file].stat().st_size
            server.sent += [file] * (request.command == "GET")
            request.reply(body, Content_Length=size, ETag=f'"{_tag(files[file])}"', X_Repo_Commit=server.commit)

    with serving(answer) as server:
        server.commit, server.token, server.faults, server.sent = "c" * 40, None, {}, []
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "TRANSFORMERS_"))}
        server.environment = kept | {"HF_ENDPOINT": server.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)}
        server.environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        yield server


if __name__ == "__main__":
    with mock_hub(sys.argv[1], Path(sys.argv[2]), None, lists=False, codes=False) as hub:
        print(f"export HF_ENDPOINT={hub.url} HF_HOME=$(mktemp -d) no_proxy=127.0.0.1", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()

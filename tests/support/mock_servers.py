"""HTTP servers on loopback: one that a test scripts, and a stand-in for the Hugging Face Hub."""

import contextlib
import hashlib
import http.server
import json
import os
import threading

_COMMIT = "c" * 40
_MOST_BYTES_SENT = 2**20


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self):
        self.server.seen.append((self.headers["Host"], self.path))
        with contextlib.suppress(OSError):  # The client may hang up.
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.server.answer(self)

    do_GET = do_HEAD = do_POST = do_DELETE = _answer  # noqa: N815

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *details):
        pass


@contextlib.contextmanager
def serving(answer, address="127.0.0.1", port=0, tls=None):
    """`answer` gets each request's handler. The server has `url`, and `seen`: each request's host and path."""
    with http.server.ThreadingHTTPServer((address, port), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.answer, server.seen, server.url = answer, [], f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def mock_hub(name, folder, cache):
    """Serves the folder as the model `name`, to a process with the server's `environment`.

    Large files are linked into the cache beforehand, where the client finds them if it asks for them.
    """
    tags = {path.name: hashlib.sha256(path.name.encode()).hexdigest() for path in folder.iterdir()}
    sizes = {file: (folder / file).stat().st_size for file in tags}
    blobs = cache / f"models--{name.replace('/', '--')}" / "blobs"
    blobs.mkdir(parents=True)
    for file in tags:
        if sizes[file] > _MOST_BYTES_SENT:
            (blobs / tags[file]).hardlink_to(folder / file)

    def answer(request):
        path = request.path.partition("?")[0]
        file = path.rpartition("/")[2]
        if path.startswith(f"/api/models/{name}/tree/"):
            listing = [{"type": "file", "path": file, "size": sizes[file], "oid": tags[file]} for file in tags]
            request.reply(json.dumps(listing).encode())
        elif path.startswith(f"/api/models/{name}"):
            siblings = [{"rfilename": file} for file in tags]
            request.reply(json.dumps({"id": name, "sha": _COMMIT, "siblings": siblings}).encode())
        elif path.startswith(f"/{name}/resolve/") and file in tags:
            body = (folder / file).read_bytes() if request.command == "GET" else b""
            request.reply(body, Content_Length=sizes[file], ETag=f'"{tags[file]}"', X_Repo_Commit=_COMMIT)
        else:
            request.reply(status=404)

    with serving(answer) as server:
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "TRANSFORMERS_"))}
        server.environment = kept | {"HF_ENDPOINT": server.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)}
        server.environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        yield server

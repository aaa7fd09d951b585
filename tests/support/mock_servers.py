"""An HTTP server on loopback that a test scripts."""

import contextlib
import http.server
import threading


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

"""Real servers on 127.0.0.1. Import the `web` fixture, or use `WebServer` in a `with`."""

import collections
import contextlib
import html
import http.server
import re
import threading
import time
import urllib.parse
from pathlib import Path
from typing import NamedTuple

import pytest


class Reply(NamedTuple):
    """Unless it is `sized`, it is sent in chunks and states no length."""

    status: int
    headers: dict
    body: bytes = b""
    sized: bool = True


class WebServer(http.server.ThreadingHTTPServer):
    """Serves a folder, with ranges, ETags and pages of links.

    Attributes:
        url: That of the folder, without a final slash.
        delay: Seconds added to each request.
        faults: What goes wrong with the next requests, one each: a status, "drop" (no reply),
            "cut" (half of the promised body), "short" (half, and says so), "shifted" (a later
            range than was asked for), "gzip" (says that the body is compressed) or `None`.
        down: A status to give to every request.
        answer: Takes a request's handler, and may return a `Reply` to send in place of the file.
        ranges, versions: Whether it honours `Range`, and whether it sends an ETag.
        requests: The path and headers of each request so far.
        sent: The bytes of all bodies so far.
        most_at_once: The most requests that were waiting out `delay` together.
    """

    request_queue_size = 512

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.delay, self.faults, self.down = delay, collections.deque(), None
        self.ranges = self.versions = True
        self.answer = lambda request: None
        self.requests, self.sent, self.at_once, self.most_at_once = [], 0, 0, 0
        self.lock, self.connections = threading.Lock(), set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(2)

    def handle_error(self, request, client_address):
        """Clients hang up when they have read enough."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, dict(self.headers)))
            fault = server.faults.popleft() if server.faults else server.down
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        time.sleep(server.delay)
        with server.lock:
            server.at_once -= 1
        target = self.path.partition("?")[0]
        target = re.sub("^http://[^/]+", "", target)  # as a proxy is asked
        path = server.folder / urllib.parse.unquote(target).lstrip("/")
        if reply := server.answer(self):
            (self._reply if reply.sized else self._reply_in_chunks)(*reply[:3])
        elif fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int) or not path.exists():
            self._reply(fault if isinstance(fault, int) else 404, {}, b"It went wrong.")
        elif path.is_dir():
            names = [urllib.parse.quote(p.name) + "/" * p.is_dir() for p in path.iterdir()]
            links = (f'<a href="{html.escape(name)}">' for name in ["../", "?sort=size", *names])
            self._reply(200, {"Content-Type": "text/html"}, "".join(links).encode())
        else:
            self._send_file(path, fault)

    do_HEAD = do_CONNECT = do_GET

    def _send_file(self, path, fault):
        status = path.stat()
        size, headers = status.st_size, {"Content-Type": "application/octet-stream"}
        if fault == "gzip":
            headers["Content-Encoding"] = "gzip"
        if self.server.versions:
            headers["ETag"] = f'"{status.st_mtime_ns}-{size}"'
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop, code = 0, size, 200
        if wanted and self.server.ranges:
            start, code = int(wanted[1]) + (fault == "shifted"), 206
            stop = min(int(wanted[2] or size) + 1 + (fault == "shifted"), size)
            if start >= size:
                return self._reply(416, headers | {"Content-Range": f"bytes */{size}"}, b"")
            stop = (start + stop) // 2 if fault == "short" else stop
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with open(path, "rb") as file:
            file.seek(start)
            self._reply(code, headers, file.read(stop - start if self.command == "GET" else 0),
                        stop - start, fault == "cut")  # fmt: skip

    def _reply(self, code, headers, body, length=None, cut=False):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if cut:
            body, self.close_connection = body[: len(body) // 2], True
        if self.command == "GET":
            with self.server.lock:
                self.server.sent += len(body)
            self.wfile.write(body)

    def _reply_in_chunks(self, code, headers, body):
        self.send_response(code)
        for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A server of the empty folder `web.folder`, with a fresh cache folder and quick outages."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("JAXBATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAXBATCH_RETRY_SECONDS", "0.5")
    (tmp_path / "served").mkdir()
    with WebServer(tmp_path / "served") as server:
        yield server

"""Tar shards, and a server on loopback for them."""

import contextlib
import io
import re
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def write_shard(path, members):
    with tarfile.open(path, "w") as shard:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            shard.addfile(header, io.BytesIO(content))
    return path


@contextlib.contextmanager
def serving(folder, ranges=True, drop_every=0, throttle_seconds=0):
    """Yield the folder's URL and a list of how many bytes each answer had, or None where it was dropped half-way."""
    answers, open_from = [], time.monotonic() + throttle_seconds

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if time.monotonic() < open_from:
                answers.append(429)
                self.send_response(429)
                self.send_header("Retry-After", str(throttle_seconds))
                return self.end_headers()
            if not (file := folder / urlsplit(self.path).path[1:]).is_file():
                return self.send_error(404)
            body, wanted = file.read_bytes(), ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if wanted else 200)
            body = body[int(wanted[1]) : int(wanted[2]) + 1] if wanted else body
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if body := self.do_HEAD():
                dropped = drop_every and len(answers) % drop_every == 1
                answers.append(None if dropped else len(body))
                self.wfile.write(body[: len(body) // 2] if dropped else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", answers
        finally:
            server.shutdown()

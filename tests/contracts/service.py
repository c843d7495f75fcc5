"""An HTTP service that records what it is sent, and answers as it is told."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def service():
    """`answers` are given in turn: a status, a body and perhaps headers; or None, to hang up. Then comes `usual`."""
    state = SimpleNamespace(seen=[], answers=[], usual=(200, {}))

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        wbufsize = -1

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            state.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
            if (answer := state.answers.pop(0) if state.answers else state.usual) is None:
                self.close_connection = True
                return
            status, body, *headers = answer() if callable(answer) else answer
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **dict(*headers),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()

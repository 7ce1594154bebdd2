import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from checkpoint_engine import ParameterServer


@pytest.fixture
def source():
    """A second job, in the test's own process."""
    with ParameterServer(device="cpu", timeout=60) as server:
        yield server


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        service = self.server
        service.requests += 1
        status, body = 200, json.dumps(metas := service.metas).encode()
        if service.token and self.headers.get("Authorization") != f"Bearer {service.token}":
            status, body = 401, b""
        elif self.path != "/v1/metas" or metas is None:
            status, body = 404, b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def service():
    """Answers `GET /v1/metas` at `url` with its `metas`, to those who have its `token`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.metas, server.token, server.requests = None, None, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

"""An upstream's HTTP server, on loopback, serving captures or whatever a test gives it."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.tools import ROOT, TEST_DATA

CAPTURES, PAGES = ROOT / "tests/fixtures/captures", ROOT / "tests/fixtures/pages"


def capture(folder, step):
    return (CAPTURES / folder / f"metrics-{step}.txt").read_text()


def copies(folder):
    """The cut-down capture, and the whole one too where the test data has it."""
    whole = TEST_DATA / "captures" / folder
    return [CAPTURES / folder, *([whole] if whole.is_dir() else [])]


class FakeUpstream:
    """``routes`` maps a path to its text, or to a function that answers the request itself."""

    def __init__(self, page=None, tls=None, host="127.0.0.1", port=0):
        self.routes = {} if page is None else {"/metrics": page}
        self.requests = []
        self.closing = threading.Event()
        upstream = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                upstream.requests.append((self.path, self.headers))
                route = upstream.routes.get(self.path.partition("?")[0])
                try:
                    route(self) if callable(route) else self.answer(404 if route is None else 200, route or "")
                except OSError:
                    return

            def answer(self, status, body="", **headers):
                body = body.encode() if isinstance(body, str) else body
                self.send_response(status)
                headers = {"Content_Type": "text/plain; version=0.0.4", "Content_Length": len(body), **headers}
                for name, value in headers.items():
                    if value is not None:
                        self.send_header(name.replace("_", "-"), str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        class LoopbackServer(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            request_queue_size = 1024

        self._server = LoopbackServer((host, port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.base = f"http{'s' if tls else ''}://{self.address}"
        self.url = f"{self.base}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def show(self, folder, step):
        """Serve a capture's step, with the JSON that the engine served beside it."""
        folder = CAPTURES / folder
        files = {
            "/metrics": f"metrics-{step}.txt",
            "/server_info": "server_info.json",
            "/v1/loads": f"loads-{step}.json",
        }
        self.routes = {path: (folder / name).read_text() for path, name in files.items() if (folder / name).exists()}
        return self

    def asked(self, path):
        return [headers for asked, headers in self.requests if asked == path]

"""A stand-in for one recorded replica: an HTTP server and a ZeroMQ publisher, on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import zmq


class RecordedReplica:
    """Serves ``page`` at ``url``, and publishes batches at ``endpoint``, as vLLM does."""

    def __init__(self, page: str) -> None:
        self.page = page
        replica = self

        class PageHandler(BaseHTTPRequestHandler):
            """Answers with the replica's present page."""

            def do_GET(self) -> None:
                if self.path != "/metrics":
                    self.send_error(404)
                    return
                body = replica.page.encode()
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), PageHandler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)  # A publisher that can tell when its subscriber is there.
        self.endpoint = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"

    def has_subscriber(self) -> bool:
        return bool(self._socket.poll(0))

    def publish(self, frames: list[bytes]) -> None:
        self._socket.send_multipart(frames)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._context.destroy(linger=0)

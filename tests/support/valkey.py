"""A real Valkey server on loopback."""

import socket
from functools import cached_property

from tests.support.processes import Process, free_port
from tests.support.tools import tool


class Valkey(Process):
    """``tls`` has the files of a certificate and of its key."""

    def __init__(self, *options, port=None, tls=None):
        self.port = port or free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        listen = ["--port", self.port]
        if tls:
            files = ["--tls-cert-file", tls[0], "--tls-key-file", tls[1]]
            listen = ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no", *files]
        super().__init__(
            [tool("valkey-server", "redis-server"), "--bind", "127.0.0.1", "--save", "", *listen, *options]
        )
        self.wait_until(self._listens)

    @cached_property
    def client(self):
        import redis  # Late, so that a benchmark's engine pays for this import as a user's does.

        return redis.Redis(host="127.0.0.1", port=self.port)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def values(self):
        return {name: self.client.get(name) for name in self.client.scan_iter()}

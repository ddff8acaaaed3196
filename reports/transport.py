"""Posting an encoded report to a sidecar, over TCP or a Unix socket."""

import http.client
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from .codec import CONTENT_TYPES
from .text import read_token

REPORTS_PATH = "/api/v1/reports"
_TIMEOUT = 2.0
_MAX_ANSWER = 256 * 1024


class RefusedError(Exception):
    """The sidecar answered, and did not take the report."""


class _Answer(msgspec.Struct):
    error: str = ""
    warnings: list[str] = []


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=_TIMEOUT)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_TIMEOUT)
        self.sock.connect(self._path)


class Transport:
    """A connection for each report: none is left open to go stale, or for a forked child to share."""

    def __init__(self, url: str, token_file: str | os.PathLike[str] | None) -> None:
        self._token_file = Path(token_file) if token_file else None
        self._socket_path = url.removeprefix("unix:").removeprefix("//") if url.startswith("unix:") else None
        self._path = REPORTS_PATH
        if self._socket_path:
            return
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
            if parts.scheme != "http" or not self._host or parts.username is not None:
                raise ValueError
        except ValueError:
            raise ValueError(
                "the address to push reports to must read like http://127.0.0.1:19841 or unix:/run/kvgauge.sock"
            ) from None
        self._path = parts.path.rstrip("/").removesuffix(REPORTS_PATH) + REPORTS_PATH

    def post(self, body: bytes) -> list[str]:
        """Send one report in MessagePack, and return the sidecar's warnings."""
        headers = {"Content-Type": CONTENT_TYPES["msgpack"], "Connection": "close"}
        if self._token_file:
            headers["Authorization"] = f"Bearer {read_token(self._token_file)}"
        connection = (
            _UnixConnection(self._socket_path)
            if self._socket_path
            else http.client.HTTPConnection(self._host, self._port, timeout=_TIMEOUT)
        )
        try:
            connection.request("POST", self._path, body, headers)
            response = connection.getresponse()
            text = response.read(_MAX_ANSWER)
        finally:
            connection.close()
        if response.status == http.client.NO_CONTENT:
            return []
        try:
            answer = msgspec.json.decode(text, type=_Answer)
        except (msgspec.DecodeError, ValueError):
            raise RefusedError(f"HTTP {response.status}; is that address kvgauge's push listener?") from None
        if response.status != http.client.OK:
            raise RefusedError(f"HTTP {response.status}: {answer.error}")
        return answer.warnings

"""Posting an encoded report to a sidecar, over TCP or a Unix socket."""

import http.client
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from ..common.files import read_token
from .codec import CONTENT_TYPES

REPORTS_PATH = "/api/v1/reports"
_TIMEOUT = 2.0
_MAX_ANSWER = 256 * 1024


class RefusedError(Exception):
    """The sidecar answered, and did not take the report."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


class _Answer(msgspec.Struct):
    """The sidecar's JSON answer to a push."""

    error: str = ""
    warnings: list[str] = []


class _UnixConnection(http.client.HTTPConnection):
    """An HTTP connection over a Unix socket."""

    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=_TIMEOUT)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_TIMEOUT)
        self.sock.connect(self._path)


class Transport:
    """An HTTP client for one thread. It keeps its connection, as a new one costs the sidecar as much as a report."""

    def __init__(self, url: str, token_file: str | os.PathLike[str] | None) -> None:
        self._token_file = Path(token_file) if token_file else None
        self._path = REPORTS_PATH
        self._connection: http.client.HTTPConnection
        if url.startswith("unix:") and (socket_path := url.removeprefix("unix:").removeprefix("//")):
            self._connection = _UnixConnection(socket_path)
            return
        try:
            parts = urlsplit(url)
            if parts.scheme != "http" or not parts.hostname or parts.username is not None:
                raise ValueError
            self._connection = http.client.HTTPConnection(parts.hostname, parts.port or 80, timeout=_TIMEOUT)
        except (ValueError, http.client.InvalidURL):
            raise ValueError(
                "the address to push reports to must read like http://127.0.0.1:19841 or unix:/run/kvgauge.sock"
            ) from None
        self._path = parts.path.rstrip("/").removesuffix(REPORTS_PATH) + REPORTS_PATH

    def post(self, body: bytes) -> list[str]:
        """Send one report in MessagePack, and return the sidecar's warnings."""
        headers = {"Content-Type": CONTENT_TYPES["msgpack"]}
        if self._token_file:
            headers["Authorization"] = f"Bearer {read_token(self._token_file)}"
        reused = self._connection.sock is not None
        try:
            status, text = self._exchange(body, headers)
        except ConnectionError:
            if not reused:
                raise
            status, text = self._exchange(body, headers)  # The sidecar closed it meanwhile, or has restarted.
        if status == http.client.NO_CONTENT:
            return []
        try:
            answer = msgspec.json.decode(text, type=_Answer)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise RefusedError(status, "is that address kvgauge's push listener?") from None
        if status != http.client.OK:
            raise RefusedError(status, answer.error)
        return answer.warnings

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, body: bytes, headers: dict[str, str]) -> tuple[int, bytes]:
        try:
            self._connection.request("POST", self._path, body, headers)
            with self._connection.getresponse() as response:
                text = response.read(_MAX_ANSWER)
        except BaseException:
            self.close()
            raise
        if response.status != http.client.NO_CONTENT:  # Some of a longer answer may be left unread.
            self.close()
        return response.status, text

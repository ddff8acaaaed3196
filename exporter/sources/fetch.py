"""Fetching from an upstream, within a limit on size. No message from here contains a credential."""

import base64
import errno
import gzip
import io
import os
import re
import ssl
import zlib
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from yarl import URL

from ...common.files import decode_text, read_text, read_token
from ...common.units import format_size
from ...reports.types import Reason

MAX_REDIRECTS = 3
_ACCEPT = "text/plain;version=0.0.4,application/json;q=0.5,*/*;q=0.1"
_STATUS_HINTS: dict[int, tuple[Reason, str]] = {
    400: ("unreachable", "check the URL; llama.cpp as a router needs ?model=NAME"),
    401: ("unreachable", "give a token file or USER:PASSWORD@, and the final URL: a redirect drops them"),
    403: ("unreachable", "it refuses these credentials"),
    404: (
        "unreachable",
        "check the port and the path, usually /metrics, or /v1/metrics on a NIM; SGLang needs --enable-metrics",
    ),
    501: ("disabled", "start llama.cpp with --metrics"),
}


OUT_OF_FILES = "kvgauge has too many files open; raise its limit, as with ulimit -n"


class FetchError(Exception):
    """A failed fetch, with the reason under which the source reads down."""

    def __init__(self, reason: Reason, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = status


class OwnLimitError(FetchError):
    """A fetch that failed for want of something in this process, which says nothing about the upstream."""


@dataclass(frozen=True)
class FetchedBody:
    """A response's body, as text."""

    text: str
    content_type: str


def parse_url(text: str) -> URL:
    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    except ValueError:
        pass
    raise ValueError("the URL must read like http://localhost:8000/metrics")


def without_secrets(url: URL) -> str:
    """A URL for messages: without its user, password, query and fragment."""
    return str(url.with_user(None).with_query(None).with_fragment(None))


def open_session() -> aiohttp.ClientSession:
    # Connections are not kept, because upstreams close idle ones before the next scrape comes.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    # aiohttp would take a gzip stream that stops early for a whole one, so we unpack bodies ourselves.
    headers = {"Accept": _ACCEPT, "Accept-Encoding": "gzip"}
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers=headers, auto_decompress=False
    )


def page_text(data: bytes, max_size: int) -> str:
    """The text of a page, which may be gzip. Raises ``FetchError`` if it is cut short, too large or not text."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_size + 1)
        except EOFError:
            raise FetchError("invalid", "it is cut short") from None
        except (OSError, zlib.error):
            raise FetchError("invalid", "its gzip stream is damaged") from None
    _check_size(len(data), max_size)
    try:
        return decode_text(data, newline=None)
    except ValueError as error:
        raise FetchError("invalid", str(error)) from None


def _check_size(size: int, max_size: int) -> None:
    if size > max_size:
        raise FetchError("invalid", f"it is over {format_size(max_size)}, the limit on a page's size")


class UpstreamClient:
    """An HTTP client with one upstream's credentials and limits. Raises ``ValueError`` if a file is unusable."""

    def __init__(self, url: URL, max_size: int, token_file: Path | None, ca_file: Path | None) -> None:
        self.url = url.with_user(None)
        self._max_size = max_size
        self._token_file = token_file
        self._basic = None
        if url.user or url.password:
            self._basic = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
        self._tls: ssl.SSLContext | None = None
        if ca_file:
            try:
                pem = read_text(ca_file).encode("ascii", "ignore").decode()
                self._tls = ssl.create_default_context(cadata=pem or "none")
            except ssl.SSLError:
                raise ValueError(f"{ca_file} holds no PEM certificate") from None
        self._authorization()

    def beside(self, path: str) -> URL:
        """The URL of ``path`` on the same server, under the same prefix as the page."""
        return self.url.with_path(re.sub(r"/[^/]*/?$", "", self.url.path, count=1) + f"/{path}")

    async def get(self, session: aiohttp.ClientSession, url: URL) -> FetchedBody:
        try:
            headers = self._authorization()
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, headers=headers, allow_redirects=False, ssl=self._tls or True) as response:
                    if response.status not in (301, 302, 303, 307, 308):
                        return await self._read(response)
                    url, headers = _redirect(url, response.headers.get("Location", "")), {}
        except ValueError as error:
            if isinstance(error, ssl.SSLError | aiohttp.ClientError):
                raise _connection_error(error) from None
            raise FetchError("unreachable", str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _connection_error(error) from None
        raise FetchError("unreachable", "it redirects in a loop")

    def _authorization(self) -> dict[str, str]:
        if self._token_file:
            return {"Authorization": f"Bearer {read_token(self._token_file)}"}  # Read each time: Secrets rotate.
        return {"Authorization": f"Basic {self._basic}"} if self._basic else {}

    async def _read(self, response: aiohttp.ClientResponse) -> FetchedBody:
        if response.status != 200:
            reason, hint = _STATUS_HINTS.get(response.status, ("unreachable", ""))
            raise FetchError(reason, f"it answers HTTP {response.status}{hint and f'; {hint}'}", response.status)
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            _check_size(len(body), self._max_size)
        return FetchedBody(page_text(bytes(body), self._max_size), response.content_type)


def _redirect(url: URL, location: str) -> URL:
    try:
        target = url.join(URL(location)).with_user(None)
        if location and target.host == url.host and target.scheme in (url.scheme, "https"):
            return target
    except ValueError:
        pass
    raise FetchError("unreachable", "it redirects to another host, or away from TLS; give the final URL")


def is_out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def _connection_error(error: Exception) -> FetchError:
    """The error in our own words, because aiohttp's messages may quote the URL or the headers."""
    if is_out_of_files(error):
        return OwnLimitError("stale", OUT_OF_FILES)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "unknown cause")
        return FetchError("unreachable", f"its certificate is not trusted ({cause}); give its CA file")
    if isinstance(error, aiohttp.ClientSSLError):
        return FetchError("unreachable", "the TLS handshake failed; does it serve plain http?")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return FetchError("unreachable", "its host name does not resolve")
    if isinstance(error, aiohttp.ClientPayloadError):
        return FetchError("invalid", "it is cut short")
    if isinstance(error, OSError) and error.errno:
        return FetchError("unreachable", os.strerror(error.errno).lower())
    return FetchError("unreachable", "it closed the connection without an HTTP answer")

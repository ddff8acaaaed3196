"""Diagnosing an upstream, a sidecar or a saved page, once."""

import asyncio
from pathlib import Path
from typing import IO

import aiohttp
import msgspec
from yarl import URL

from ..collectors.diagnosis import Status, diagnose_all
from ..collectors.page import Page, PageError
from ..collectors.sidecar_page import is_sidecar, read_sidecar_page
from ..collectors.snapshot import Snapshot
from ..collectors.upstream import PageHistory, detect, parse
from .commands.upstreams import UpstreamCommands, UpstreamPlace
from .routes.status import STATUS_API
from .sources.clock import UpstreamClock
from .sources.fetch import FetchedBody, FetchError, UpstreamClient, open_session, page_text, without_secrets
from .sources.target import Target, parse_body

SOURCE = "engine"
# TensorRT-LLM's path is tried first, because reading its /metrics would empty it for whoever else reads it. The
# last is a NIM's.
_PAGES = ("prometheus/metrics", "metrics", "v1/metrics")
# The commands for a saved page have to assume where it came from.
_USUAL_URL = URL("http://localhost:8000/metrics")
_MAX_SIZE = 64 * 2**20


def diagnose_file(file: IO[bytes], name: str) -> Status:
    """Diagnose a saved page. Raises ``ValueError`` with a message for the user, as ``diagnose_url`` does."""
    try:
        text = page_text(file.read(_MAX_SIZE + 1), _MAX_SIZE)
        page = parse(text)
        if is_sidecar(page):
            return diagnose_all(read_sidecar_page(text))
        return diagnose_all(Snapshot(PageHistory(SOURCE).sources(detect(page), {}, None)), _commands(_USUAL_URL))
    except (FetchError, PageError) as error:
        raise ValueError(f"cannot read {name}: {error}") from None


async def diagnose_url(url: URL, timeout: float, token_file: Path | None, ca_file: Path | None) -> Status:
    """Diagnose a server. ``url`` is its metrics page, or just its address."""
    candidates = [url / path for path in _PAGES] if url.path in ("", "/") else [url]
    async with open_session() as session:
        try:
            async with asyncio.timeout(timeout):
                client, body, page = await _find_page(
                    session, [UpstreamClient(each, _MAX_SIZE, token_file, ca_file) for each in candidates]
                )
            if is_sidecar(page):
                return await _ask_sidecar(session, client, timeout) or diagnose_all(read_sidecar_page(body.text))
        except TimeoutError:
            raise ValueError(f"cannot read {without_secrets(url)}: it did not answer within {timeout:g}s") from None
        except (FetchError, PageError) as error:
            raise ValueError(f"cannot read {without_secrets(url)}: {error}") from None
        sources = await Target(SOURCE, client, timeout, UpstreamClock()).sources(session)
    if sources[0].down:
        raise ValueError(sources[0].advice.warnings[0])
    return diagnose_all(Snapshot(sources), _commands(client.url))


def _commands(url: URL) -> UpstreamCommands:
    return UpstreamCommands([UpstreamPlace(SOURCE, url)], standalone=True)


async def _find_page(
    session: aiohttp.ClientSession, clients: list[UpstreamClient]
) -> tuple[UpstreamClient, FetchedBody, Page]:
    """The first of these that is a metrics page. If none is, the error is that of the likeliest one."""
    errors: list[Exception] = []
    for client in clients:
        try:
            body = await client.get(session, client.url)
            return client, body, parse_body(body)
        except (FetchError, PageError) as error:
            errors.append(error)
    raise errors[_PAGES.index("metrics") if len(errors) > 1 else 0]


async def _ask_sidecar(session: aiohttp.ClientSession, client: UpstreamClient, timeout: float) -> Status | None:
    """A sidecar's own diagnosis. Unlike its metrics page, it has the fixes and the upstreams' misleading figures."""
    try:
        async with asyncio.timeout(timeout):
            body = await client.get(session, client.beside(STATUS_API.lstrip("/")))
        return msgspec.json.decode(body.text, type=Status)
    except (FetchError, TimeoutError, msgspec.DecodeError, RecursionError):
        return None

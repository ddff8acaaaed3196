"""Enforcing the web config on the web listener, and reloading it when its files change."""

import asyncio
import base64
import hmac
import logging
import math
import os
import ssl
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from ...common.log_throttle import LogThrottle
from .rate_limit import TokenBucket
from .tls import alternative_names
from .webconfig import WebConfig, load_web_config

MAX_WAITING_PASSWORD_CHECKS = 16

log = logging.getLogger("kvgauge.access")


class WebAuth:
    """Enforces the web config at ``path``, except on ``open_paths``. Without a file, it lets everyone in."""

    def __init__(self, path: Path | None, open_paths: Collection[str]) -> None:
        self._path, self._open_paths = path, open_paths
        self._config = load_web_config(path) if path else WebConfig()
        if path and not self._config.checks():
            log.warning("%s sets neither TLS nor users, so the web listener is open to all", path)
        self._warn_of_config()
        self._loaded = self._stamp()
        self._bucket = TokenBucket()
        self._throttle = LogThrottle(log)
        # bcrypt is slow on purpose. It gets one thread, and a correct password is remembered by a keyed digest.
        self._worker = ThreadPoolExecutor(1, "kvgauge-bcrypt")
        self._waiting = 0
        self._key = os.urandom(32)
        self._passed: dict[str, bytes] = {}

    def tls(self) -> ssl.SSLContext | None:
        tls = self._current().tls
        return tls.context if tls else None

    def protect(self, app: web.Application) -> None:
        app.middlewares.append(self._guard)
        app.on_response_prepare.append(self._add_headers)

    async def _add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        # These are added, not set: a browser enforces the status page's own Content-Security-Policy as well.
        response.headers.extend(self._config.headers)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in self._open_paths:
            config = self._current()
            if config.tls and config.tls.needs_client_certificate:
                _check_certificate(request, config.tls.allowed_names)
            # Clients without a certificate cannot use up the limit, but it does slow down guesses at a password.
            if config.rate_limit and (wait := self._bucket.take(config.rate_limit)):
                self._throttle.warning("rate", "refusing requests that are over the rate_limit of %s", self._path)
                retry = {"Retry-After": str(math.ceil(wait))}
                raise web.HTTPTooManyRequests(text="The web config's rate_limit is exceeded.\n", headers=retry)
            if config.users and not await self._is_user(config.users, request.headers.get("Authorization", "")):
                challenge = {"WWW-Authenticate": 'Basic realm="kvgauge", charset="UTF-8"'}
                raise web.HTTPUnauthorized(text="A user name and password are required.\n", headers=challenge)
        return await handler(request)

    def _warn_of_config(self) -> None:
        for warning in self._config.warnings:
            log.warning("%s: %s", self._path, warning)

    def _stamp(self) -> list[tuple[int, int, int] | None]:
        stamps: list[tuple[int, int, int] | None] = []
        named = self._config.tls.files if self._config.tls else []
        for file in (self._path, *named) if self._path else ():
            try:
                status = file.stat()
                stamps.append((status.st_ino, status.st_ctime_ns, status.st_size))
            except OSError:
                stamps.append(None)
        return stamps

    def _current(self) -> WebConfig:
        if self._path is None or (stamp := self._stamp()) == self._loaded:
            return self._config
        try:
            config = load_web_config(self._path)
            # A file caught halfway through being rewritten reads as empty, which must not let everyone in.
            if lost := self._config.checks() - config.checks():
                raise ValueError(f"turning off {' and '.join(sorted(lost))} takes a restart")
        except ValueError as error:
            self._throttle.warning("reload", "keeping the web configuration that is loaded: %s", error)
        else:
            self._config, self._loaded = config, stamp
            log.info("reloaded %s", self._path)
            self._warn_of_config()
        return self._config

    async def _is_user(self, users: dict[str, bytes], authorization: str) -> bool:
        import bcrypt

        scheme, _, encoded = authorization.partition(" ")
        try:
            name_bytes, _, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
            name = name_bytes.decode()
        except ValueError:
            return False
        if scheme.lower() != "basic":
            return False
        # An unknown name costs as much as a known one, so that timing does not tell them apart.
        hashed = users.get(name) or next(iter(users.values()))
        proof = hmac.digest(self._key, hashed + password, "sha256")
        if name in users and hmac.compare_digest(self._passed.get(name, b""), proof):
            return True
        if self._waiting >= MAX_WAITING_PASSWORD_CHECKS:
            raise web.HTTPTooManyRequests(text="Too many passwords are waiting to be checked.\n")
        self._waiting += 1
        try:
            # bcrypt reads 72 bytes, and htpasswd cuts a longer password there.
            matches = await asyncio.wrap_future(self._worker.submit(bcrypt.checkpw, password[:72], hashed))
        finally:
            self._waiting -= 1
        if matches and name in users:
            self._passed[name] = proof
            return True
        return False


def _check_certificate(request: web.Request, allowed_names: frozenset[str]) -> None:
    if not (certificate := request.get_extra_info("peercert")):
        raise web.HTTPForbidden(text="A client certificate is required.\n")
    if allowed_names and allowed_names.isdisjoint(alternative_names(certificate)):
        raise web.HTTPForbidden(text="The client certificate has no name that client_allowed_sans lists.\n")

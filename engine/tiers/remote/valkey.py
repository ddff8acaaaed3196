"""A remote store on a Valkey or Redis server."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ....common.files import read_text
from ...config import CacheConfig
from ...errors import ConfigError

try:
    import redis
except ImportError:
    raise ConfigError("remote_url needs the redis package, which the engine extra has: pip install redis") from None

_PREFIX = "kvgauge:"


class _Login(redis.CredentialProvider):
    """The user and the password. A file is read for each new connection, so that its password can be changed."""

    def __init__(self, user: str | None, password: str | None, file: Path | None) -> None:
        self._user, self._file = user, file
        self.passwords = [password] if password else []  # All that were ever used, the latest first.

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        if self._file:
            if not (password := read_text(self._file).strip()):
                raise ValueError(f"{self._file} is empty: write the password into it")
            self.passwords = list(dict.fromkeys([password, *self.passwords]))
        return (self._user, self.passwords[0]) if self._user else (self.passwords[0],)


class ValkeyStore:
    """Each page is one string. It has no time to live, so the server's ``maxmemory-policy`` decides when it goes."""

    def __init__(self, config: CacheConfig) -> None:
        options = _parse(config.remote_url or "")
        file = Path(config.remote_password_file) if config.remote_password_file else None
        if file and "password" in options:
            raise ConfigError("remote_url has a password, and so has remote_password_file: drop one of them")
        self._login = login = _Login(options.get("username"), options.get("password"), file)
        if file or login.passwords:
            try:
                login.get_credentials()
            except ValueError as error:
                raise ConfigError(f"remote_password_file: {error}") from None
            options |= {"username": None, "password": None, "credential_provider": login}
        for option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
            if option in options and not os.access(options[option], os.R_OK):
                raise ConfigError(f"cannot read {options[option]}: check {option} in remote_url")
        place = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.name = f"the remote tier at {place}"
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), config.remote_timeout)
        options = {"protocol": 2, "socket_read_size": 1 << 20, **timeouts, **options, "decode_responses": False}
        try:
            pool = redis.ConnectionPool(**options)
            pool.connection_class(**pool.connection_kwargs)  # This checks the options, and does not connect.
        except (TypeError, ValueError, redis.RedisError) as error:
            raise ConfigError(f"remote_url has an option that the client refuses: {self.explain(error)}") from None
        self._client = redis.Redis.from_pool(pool)

    def find(self, names: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for name in names:
            pipeline.touch(_PREFIX + name)
        return list(map(bool, pipeline.execute()))

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        values: Any = self._client.mget([_PREFIX + name for name in sizes])
        return list(values)

    def put(self, name: str, value: bytes) -> None:
        self._client.set(_PREFIX + name, value)

    def explain(self, error: Exception) -> str:
        text = str(error).rstrip(".") or type(error).__name__
        text = text.partition(", with args beginning with")[0]  # A server repeats a command that it does not know.
        for password in self._login.passwords:
            text = text.replace(password, "***")
        if isinstance(error, redis.AuthenticationError):
            return f"{text} (check remote_password_file, and the user in remote_url)"
        if isinstance(error, redis.OutOfMemoryError):
            return f"{text} (set the server's maxmemory-policy to allkeys-lru)"
        return text

    def close(self) -> None:
        self._client.close()


def _parse(url: str) -> dict[str, Any]:
    """No error repeats any of the URL, since a password that was not escaped can end up in any part of it."""
    try:
        options: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
        parts = urlsplit(url)
        cut_short = parts.netloc and "@" in parts.path + parts.query + parts.fragment
        if (parts.hostname or parts.scheme == "unix") and not cut_short:
            return options
    except ValueError:
        pass
    raise ConfigError(
        "remote_url is not valid: write redis://HOST:PORT, rediss://HOST:PORT for TLS, or unix://PATH. Give a password "
        "with remote_password_file"
    )

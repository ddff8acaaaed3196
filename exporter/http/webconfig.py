"""The file of ``--web.config.file``, in exporter-toolkit's format."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct

from ...common.files import read_text
from .rate_limit import RateLimit
from .tls import ServerTls, TlsSection, YamlBool, is_true

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
# Any other header could break a response, as Content-Length would.
_HEADERS = (
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
)
# A browser ignores any other value of these, and the protection would be lost without a sign.
_HEADER_VALUES = {"x-content-type-options": ("nosniff",), "x-frame-options": ("deny", "sameorigin")}
# Go's durations, which have smaller units than kvgauge's flags, and in which a bare number is nanoseconds.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d{{1,19}}(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})", re.ASCII)


class _HttpSection(Struct, forbid_unknown_fields=True):
    """The file's ``http_server_config``."""

    http2: YamlBool | None = None
    headers: dict[str, str | None] | None = None


class _RateLimitSection(Struct, forbid_unknown_fields=True):
    """The file's ``rate_limit``."""

    interval: str | None = None
    burst: str | None = None


class _WebConfigFile(Struct, forbid_unknown_fields=True):
    """The whole file, as it is written."""

    tls_server_config: TlsSection | None = None
    http_server_config: _HttpSection | None = None
    basic_auth_users: dict[str, str | None] | None = None
    rate_limit: _RateLimitSection | None = None


@dataclass(frozen=True)
class WebConfig:
    """A web config that is ready for use. ``warnings`` say what in it is not done as written."""

    tls: ServerTls | None = None
    users: dict[str, bytes] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    rate_limit: RateLimit | None = None
    warnings: tuple[str, ...] = ()

    def checks(self) -> set[str]:
        """The kinds of check that a client must pass."""
        checks = {
            "TLS": self.tls,
            "client certificates": self.tls and self.tls.needs_client_certificate,
            "client_allowed_sans": self.tls and self.tls.allowed_names,
            "passwords": self.users,
        }
        return {name for name, made in checks.items() if made}


def load_web_config(path: Path) -> WebConfig:
    """Raises ``ValueError`` naming the key or file at fault. No message repeats a value that could be a secret."""
    text = read_text(path)
    try:
        file = msgspec.convert(_parse_yaml(text), _WebConfigFile | None) or _WebConfigFile()
        users = {name: _password_hash(name, digest) for name, digest in (file.basic_auth_users or {}).items()}
        section, http = file.tls_server_config, file.http_server_config or _HttpSection()
        tls = ServerTls(section, path.parent) if section and section != TlsSection() else None
        warnings = list(tls.warnings) if tls else []
        if http.http2 and is_true(http.http2):
            warnings.append("http_server_config.http2 is ignored, because kvgauge speaks only HTTP/1.1")
        limit = _rate_limit(file.rate_limit or _RateLimitSection())
        return WebConfig(tls, users, _headers(http.headers or {}), limit, tuple(warnings))
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`").replace("`object | null`", "a mapping of keys to values")
        raise ValueError(f"{path}: {problem}{_choices(str(error))}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _choices(error: str) -> str:
    """The keys or values that may stand at the place of one of msgspec's errors."""
    kind: Any = _WebConfigFile
    for key in re.findall(r"\w+", error.partition(" - at `$")[2]):
        if key in getattr(kind, "__struct_fields__", ()):
            kind = get_args(get_type_hints(kind)[key])[0]
    if keys := getattr(kind, "__struct_fields__", ()):
        return f". The keys there are {', '.join(keys)}"
    if get_origin(kind) is Literal:
        return ". Choose true or false" if kind == YamlBool else f". Choose from {', '.join(get_args(kind))}"
    return ". Write NAME: VALUE on each line under it" if get_origin(kind) is dict else ""


def _parse_yaml(text: str) -> Any:
    import yaml  # Imported only by a sidecar that has a web config.

    class TextLoader(yaml.BaseLoader):
        """Reads every value but null as text, so that a user named "no" or "007" keeps that name."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping, seen = super().construct_mapping(node, deep), set()
            for key, _ in node.value:
                if key.value in seen:  # PyYAML keeps the last one, which would silently drop users or turn TLS off.
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}; keep one")
                seen.add(key.value)
            return {key: _none_if_null(value) for key, value in mapping.items()}

    try:
        return _none_if_null(yaml.load(text, TextLoader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        tabs = "; indent with spaces, not tabs" if "\t" in text else ""
        raise ValueError(f"{line} is not valid YAML ({error.problem}){tabs}") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError("this is not a YAML file") from None


def _none_if_null(value: Any) -> Any:
    return None if value in ("", "null", "~") else value


def _password_hash(user: str, digest: str | None) -> bytes:
    if digest is None or not _BCRYPT.fullmatch(digest):
        raise ValueError(f"basic_auth_users.{user} must be a bcrypt hash, as from: htpasswd -nBC 10 {user}")
    return digest.encode()


def _headers(given: dict[str, str | None]) -> dict[str, str]:
    headers = {}
    for name, value in given.items():
        if name.lower() not in map(str.lower, _HEADERS):
            raise ValueError(f"http_server_config.headers cannot set {name}; it can set {', '.join(_HEADERS)}")
        text = " ".join((value or "").split())  # A long policy is often written on several lines.
        if not (text.isascii() and text.isprintable()):
            raise ValueError(f"http_server_config.headers.{name} must be printable ASCII")
        if not text:
            continue
        if (values := _HEADER_VALUES.get(name.lower())) and text.lower() not in values:
            raise ValueError(f"http_server_config.headers.{name} must be {' or '.join(values)}")
        headers[name] = text
    return headers


def _rate_limit(section: _RateLimitSection) -> RateLimit | None:
    text = section.interval or "0"
    text += "ns" * text.isdigit()
    if _DURATION_PART.sub("", text):
        raise ValueError("rate_limit.interval must be a duration, such as 100ms or 1s; 0 turns the limit off")
    if not (interval := sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))):
        return None
    if not section.burst or not re.fullmatch(r"[1-9][0-9]{0,18}", section.burst):
        raise ValueError("rate_limit.burst must be a whole number from 1 up, or no request would be let in")
    return RateLimit(interval, int(section.burst))

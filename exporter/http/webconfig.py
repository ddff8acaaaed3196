"""The file of ``--web.config.file``: the part of exporter-toolkit's format that kvgauge supports."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...common.files import read_text

_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")


class _TlsSection(Struct, forbid_unknown_fields=True):
    """The file's ``tls_server_config``."""

    cert_file: str | None = None
    key_file: str | None = None
    client_auth_type: Literal["NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"] | None = None
    client_ca_file: str | None = None
    min_version: Literal["TLS12", "TLS13"] | None = None
    max_version: Literal["TLS12", "TLS13"] | None = None


class _WebConfigFile(Struct, forbid_unknown_fields=True):
    """The whole file, as it is written."""

    tls_server_config: _TlsSection | None = None
    basic_auth_users: dict[str, str | None] | None = None


_SUPPORTED = (
    "kvgauge supports basic_auth_users, which maps names to bcrypt hashes, and tls_server_config with cert_file, "
    "key_file, client_ca_file, client_auth_type (NoClientCert, VerifyClientCertIfGiven or RequireAndVerifyClientCert), "
    "min_version and max_version (TLS12 or TLS13)"
)


@dataclass(frozen=True)
class WebConfig:
    """A web config that is ready for use. ``files`` are those that it names, which are watched for changes."""

    tls: ssl.SSLContext | None = None
    needs_client_certificate: bool = False
    users: dict[str, bytes] = field(default_factory=dict)
    files: tuple[Path, ...] = ()


def load_web_config(path: Path) -> WebConfig:
    """Raises ``ValueError`` naming the key or file at fault. No message repeats a value that could be a secret."""
    text = read_text(path)
    try:
        file = msgspec.convert(_parse_yaml(text), _WebConfigFile | None) or _WebConfigFile()
        users = {name: _password_hash(name, digest) for name, digest in (file.basic_auth_users or {}).items()}
        tls = file.tls_server_config
        if tls is None or tls == _TlsSection():
            return WebConfig(users=users)
        named = {"cert_file": tls.cert_file, "key_file": tls.key_file, "client_ca_file": tls.client_ca_file}
        files = {key: path.parent / name for key, name in named.items() if name}
        needs_certificate = tls.client_auth_type == "RequireAndVerifyClientCert"
        return WebConfig(_tls_context(tls, files), needs_certificate, users, tuple(files.values()))
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`").replace("`object | null`", "a mapping of keys to values")
        raise ValueError(f"{path}: {problem}. {_SUPPORTED}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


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


def _tls_context(tls: _TlsSection, files: dict[str, Path]) -> ssl.SSLContext:
    verifies = tls.client_auth_type not in (None, "NoClientCert")
    for key in ("cert_file", "key_file", *(["client_ca_file"] if verifies else [])):
        if key not in files:
            raise ValueError(f"tls_server_config.{key} is missing")
    if "client_ca_file" in files and not verifies:
        raise ValueError("tls_server_config.client_ca_file does nothing without a client_auth_type that verifies")
    contents = {key: read_text(file) for key, file in files.items()}

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _VERSIONS[tls.min_version or "TLS12"]
    context.maximum_version = _VERSIONS[tls.max_version or "TLS13"]
    if context.minimum_version > context.maximum_version:
        raise ValueError("tls_server_config.min_version is above max_version")
    try:
        context.load_cert_chain(files["cert_file"], files["key_file"], password="")  # Never prompt for a password.
    except OSError:
        raise ValueError(
            f"{files['cert_file']} and {files['key_file']} must be a PEM certificate and its own unencrypted key"
        ) from None
    if verifies:
        # The handshake never requires a certificate, since the kubelet has none. WebAuth checks each request instead.
        context.verify_mode = ssl.CERT_OPTIONAL
        try:
            context.load_verify_locations(cadata=contents["client_ca_file"].encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise ValueError(f"{files['client_ca_file']} holds no PEM certificate") from None
    return context

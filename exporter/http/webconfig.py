"""The file of ``--web.config.file``: the part of exporter-toolkit's format that kvgauge supports."""

import re
import ssl
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.files import read_text

_TLS_KEYS = ("cert_file", "key_file", "client_auth_type", "client_ca_file", "min_version", "max_version")
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_CLIENT_AUTH = ("NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert")
_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")


@dataclass(frozen=True)
class WebConfig:
    tls: ssl.SSLContext | None = None
    needs_client_certificate: bool = False
    users: dict[str, bytes] = field(default_factory=dict)
    files: tuple[Path, ...] = ()


def load_web_config(path: Path) -> WebConfig:
    """Raises ``ValueError`` naming the key or file at fault. No message repeats a value that could be a secret."""
    import yaml

    text = read_text(path)
    try:
        # BaseLoader leaves every scalar a string, so a user named "no" or "007" keeps that name.
        _refuse_repeated_keys(yaml.compose(text, yaml.BaseLoader))
        top = _section(yaml.load(text, yaml.BaseLoader), "", ("tls_server_config", "basic_auth_users"))
        users = _users(top.get("basic_auth_users"))
        tls = _section(top.get("tls_server_config"), "tls_server_config.", _TLS_KEYS)
        for key, value in tls.items():
            if not isinstance(value, str):
                raise ValueError(f"tls_server_config.{key} must be a single value")
        if not tls:
            return WebConfig(users=users)
        files = {key: path.parent / tls[key] for key in _TLS_KEYS if key.endswith("_file") and key in tls}
        client_auth = _choice(tls, "client_auth_type", _CLIENT_AUTH, "NoClientCert")
        context = _context(tls, files, client_auth)
        return WebConfig(context, client_auth == "RequireAndVerifyClientCert", users, tuple(files.values()))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        tabs = "; indent with spaces, not tabs" if "\t" in text else ""
        raise ValueError(f"{path}: {line} is not valid YAML ({error.problem}){tabs}") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"{path}: this is not a YAML file") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _refuse_repeated_keys(node: Any) -> None:
    """PyYAML keeps the last, which would silently drop users or turn TLS off."""
    if node is None or node.id != "mapping":
        return
    seen = set()
    for key, child in node.value:
        if str(key.value) in seen:
            raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}; keep one")
        seen.add(str(key.value))
        _refuse_repeated_keys(child)


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if value in (None, "", "null", "~"):
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping of keys to values")
    return value


def _section(value: Any, prefix: str, supported: tuple[str, ...]) -> dict[str, Any]:
    section = _mapping(value, prefix.rstrip(".") or "the file")
    if unsupported := [prefix + key for key in section if key not in supported]:
        raise ValueError(f"kvgauge does not support {', '.join(unsupported)}; it supports {', '.join(supported)}")
    return {key: value for key, value in section.items() if value not in ("", "null", "~")}


def _users(value: Any) -> dict[str, bytes]:
    users = _mapping(value, "basic_auth_users")
    for name, digest in users.items():
        if not isinstance(digest, str) or not _BCRYPT.fullmatch(digest):
            raise ValueError(f"basic_auth_users.{name} must be a bcrypt hash, as from: htpasswd -nBC 10 {name}")
    return {name: digest.encode() for name, digest in users.items()}


def _choice(tls: dict[str, str], key: str, choices: Collection[str], default: str) -> str:
    if (value := tls.get(key, default)) not in choices:
        raise ValueError(f"tls_server_config.{key} cannot be {value}; kvgauge supports {', '.join(choices)}")
    return value


def _context(tls: dict[str, str], files: dict[str, Path], client_auth: str) -> ssl.SSLContext:
    verifies = client_auth != "NoClientCert"
    for key in ("cert_file", "key_file", *(["client_ca_file"] if verifies else [])):
        if key not in files:
            raise ValueError(f"tls_server_config.{key} is missing")
    if "client_ca_file" in files and not verifies:
        raise ValueError("tls_server_config.client_ca_file does nothing without a client_auth_type that verifies")
    contents = {key: read_text(file) for key, file in files.items()}

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _VERSIONS[_choice(tls, "min_version", _VERSIONS, "TLS12")]
    context.maximum_version = _VERSIONS[_choice(tls, "max_version", _VERSIONS, "TLS13")]
    if context.minimum_version > context.maximum_version:
        raise ValueError("tls_server_config.min_version is above max_version")
    try:
        context.load_cert_chain(files["cert_file"], files["key_file"], password="")  # Never prompt for one.
    except OSError:
        raise ValueError(
            f"{files['cert_file']} and {files['key_file']} must be a PEM certificate and its own unencrypted key"
        ) from None
    if verifies:
        # Optional even where it is required: the kubelet has no certificate, so the check is made for each request.
        context.verify_mode = ssl.CERT_OPTIONAL
        try:
            context.load_verify_locations(cadata=contents["client_ca_file"].encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise ValueError(f"{files['client_ca_file']} holds no PEM certificate") from None
    return context

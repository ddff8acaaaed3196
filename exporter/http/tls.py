"""The web config's ``tls_server_config``, turned from Go's terms into Python's.

Where Python cannot do what a key asks, the listener is at least as strict as asked, or the key is refused.
"""

import contextlib
import ipaddress
import os
import ssl
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from ...common.files import read_text

# YAML's spellings of a boolean, since every value in the file is read as text.
YamlBool = Literal[
    "true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON",
    "false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF",
]  # fmt: skip

_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_REQUIRE_ANY = ("RequireAnyClientCert", "RequireClientCert")
# By Go's name, OpenSSL's. The curves that the most clients have come first.
_CURVES = {"CurveP256": "prime256v1", "X25519": "X25519", "CurveP384": "secp384r1", "CurveP521": "secp521r1"}
_CIPHERS = {
    f"TLS_{exchange}_WITH_{cipher}": f"{prefix}{suffix}"
    for exchange, prefix in (("ECDHE_ECDSA", "ECDHE-ECDSA-"), ("ECDHE_RSA", "ECDHE-RSA-"), ("RSA", ""))
    for cipher, suffix in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("AES_128_CBC_SHA", "AES128-SHA"),
        ("AES_256_CBC_SHA", "AES256-SHA"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
        ("CHACHA20_POLY1305", "CHACHA20-POLY1305"),
    )
    if prefix or "AES" in cipher
}
_TLS13_CIPHERS = {"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"}


def is_true(value: YamlBool) -> bool:
    return value.lower() in ("true", "yes", "on")


class TlsSection(Struct, forbid_unknown_fields=True):
    """The file's ``tls_server_config``."""

    cert: str | None = None
    cert_file: str | None = None
    key: str | None = None
    key_file: str | None = None
    client_ca: str | None = None
    client_ca_file: str | None = None
    client_auth_type: (
        Literal[
            "NoClientCert",
            "RequestClientCert",
            "VerifyClientCertIfGiven",
            "RequireAndVerifyClientCert",
            "RequireAnyClientCert",
            "RequireClientCert",
        ]
        | None
    ) = None
    client_allowed_sans: list[str] | None = None
    min_version: Literal["TLS10", "TLS11", "TLS12", "TLS13"] | None = None
    max_version: Literal["TLS12", "TLS13"] | None = None
    cipher_suites: list[str] | None = None
    prefer_server_cipher_suites: YamlBool | None = None
    curve_preferences: list[str] | None = None


class _Pem(NamedTuple):
    """A certificate or a key, with what a message calls it. It has no file if it is written in the config itself."""

    name: str
    text: str
    file: Path | None


class ServerTls:
    """A section that is ready for use. ``files`` are those that it names, relative to ``folder``.

    ``warnings`` say what is not done as written. The constructor raises ``ValueError`` naming the key or file at fault.
    """

    def __init__(self, section: TlsSection, folder: Path) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.needs_client_certificate = section.client_auth_type in ("RequireAndVerifyClientCert", *_REQUIRE_ANY)
        self.allowed_names = frozenset(map(_comparable, section.client_allowed_sans or ()))
        self.files: list[Path] = []
        self.warnings: list[str] = []
        self._section, self._folder = section, folder
        self._load_identity()
        self._set_client_checks()
        self._set_versions()
        self._set_ciphers()
        self._set_curve()

    def _warn(self, message: str) -> None:
        self.warnings.append(f"tls_server_config.{message}")

    def _pem(self, key: str) -> _Pem | None:
        inline, name = getattr(self._section, key), getattr(self._section, f"{key}_file")
        if not name:
            return _Pem(f"tls_server_config.{key}", inline, None) if inline else None
        if inline:
            self._warn(f"{key} is ignored, because {key}_file is set too")
        self.files.append(file := self._folder / name)
        return _Pem(str(file), read_text(file), file)

    def _load_identity(self) -> None:
        certificate, key = self._pem("cert"), self._pem("key")
        if not certificate or not key:
            missing = "key" if certificate else "cert"
            raise ValueError(f"tls_server_config.{missing}_file is missing; set it, or put the PEM text in {missing}")
        try:
            with _as_file(certificate) as certificate_path, _as_file(key) as key_path:
                self.context.load_cert_chain(certificate_path, key_path, password="")  # Never prompt for a password.
        except OSError:
            folded = any(not pem.file and "-----\n" not in pem.text.strip() for pem in (certificate, key))
            hint = "; inline PEM needs its line breaks, so begin the value with |" if folded else ""
            raise ValueError(
                f"{certificate.name} and {key.name} must be a PEM certificate and its own unencrypted key{hint}"
            ) from None

    def _set_client_checks(self) -> None:
        policy, authority = self._section.client_auth_type or "NoClientCert", self._pem("client_ca")
        if self._section.client_allowed_sans == []:
            raise ValueError("tls_server_config.client_allowed_sans is empty, which allows nobody; list the names")
        if self.allowed_names and not self.needs_client_certificate:
            raise ValueError("tls_server_config.client_allowed_sans needs client_auth_type: RequireAndVerifyClientCert")
        if policy == "RequestClientCert":
            self._warn(f"client_auth_type: {policy} keeps nobody out, so clients are not asked for a certificate")
        elif policy == "NoClientCert":
            if authority:
                raise ValueError("tls_server_config's client CA does nothing without a client_auth_type that verifies")
        elif not authority:
            reason = "kvgauge cannot accept a client certificate without verifying it"
            raise ValueError(f"tls_server_config.client_ca_file is missing, and {policy} needs it: {reason}")
        else:
            if policy in _REQUIRE_ANY:
                self._warn(f"client_auth_type: {policy} is taken as RequireAndVerifyClientCert")
            # The handshake never requires a certificate, since the kubelet has none. WebAuth checks each request.
            self.context.verify_mode = ssl.CERT_OPTIONAL
            try:
                self.context.load_verify_locations(cadata=authority.text.encode("ascii", "ignore").decode())
            except (ssl.SSLError, ValueError):
                raise ValueError(f"{authority.name} holds no PEM certificate") from None

    def _set_versions(self) -> None:
        lowest = self._section.min_version or "TLS12"
        if lowest not in _VERSIONS:
            self._warn(f"min_version: {lowest} is too old, so TLS12 is the lowest version")
            lowest = "TLS12"
        self.context.minimum_version = _VERSIONS[lowest]
        self.context.maximum_version = _VERSIONS[self._section.max_version or "TLS13"]
        if self.context.minimum_version > self.context.maximum_version:
            raise ValueError("tls_server_config.min_version is above max_version")

    def _set_ciphers(self) -> None:
        if not is_true(self._section.prefer_server_cipher_suites or "true"):
            self.context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
        if not self._section.cipher_suites:
            return
        suites = self._known("cipher_suites", [*_CIPHERS, *sorted(_TLS13_CIPHERS)])
        if set() < _TLS13_CIPHERS.intersection(suites) < _TLS13_CIPHERS:
            self._warn("cipher_suites does not limit the suites of TLS 1.3, just as in exporter-toolkit")
        if older := [_CIPHERS[suite] for suite in suites if suite in _CIPHERS]:
            try:
                self.context.set_ciphers(":".join(older))
            except ssl.SSLError:
                raise ValueError("this system's OpenSSL allows none of tls_server_config.cipher_suites") from None
        elif self._section.max_version == "TLS12":
            raise ValueError("tls_server_config.cipher_suites has no suite of TLS 1.2, which is the max_version")
        else:
            self.context.minimum_version = ssl.TLSVersion.TLSv1_3

    def _set_curve(self) -> None:
        if not self._section.curve_preferences:
            return
        curves = self._known("curve_preferences", _CURVES)
        chosen = next(curve for curve in _CURVES if curve in curves)
        try:
            self.context.set_ecdh_curve(_CURVES[chosen])
        except (ssl.SSLError, ValueError):
            raise ValueError(f"tls_server_config.curve_preferences: this system's OpenSSL lacks {chosen}") from None
        if len(set(curves)) > 1:
            self._warn(f"curve_preferences: only {chosen} is offered, because Python cannot set a list of curves")

    def _known(self, key: str, known: Collection[str]) -> list[str]:
        """The names in a list that kvgauge knows. Leaving the others out can only narrow what clients may use."""
        names: list[str] = getattr(self._section, key)
        unknown = ", ".join(name for name in names if name not in known)
        if not any(name in known for name in names):
            raise ValueError(
                f"tls_server_config.{key}: kvgauge does not know {unknown}; choose from {', '.join(known)}"
            )
        if unknown:
            self._warn(f"{key}: kvgauge does not know {unknown}, and offers only the rest")
        return [name for name in names if name in known]


def alternative_names(certificate: Mapping[str, Any]) -> set[str]:
    """The names in a client's certificate that ``client_allowed_sans`` can list. Its common name is not one."""
    kinds = ("DNS", "email", "URI", "IP Address")
    return {_comparable(name) for kind, name in certificate.get("subjectAltName", ()) if kind in kinds}


def _comparable(name: str) -> str:
    """OpenSSL and Go write an IPv6 address differently."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(name))
    return name


@contextlib.contextmanager
def _as_file(pem: _Pem) -> Iterator[Path]:
    """``ssl`` takes keys only from files. An inline one gets a file with no name, which on Linux is in memory."""
    if pem.file:
        yield pem.file
        return
    with os.fdopen(os.memfd_create("pem"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(pem.text.encode(errors="replace"))
        file.seek(0)
        yield Path(f"/dev/fd/{file.fileno()}")

"""TLS, client certificates, passwords and the push token, against the real process."""

import base64
import shutil
import socket
import ssl
import subprocess
import sys
import time

import bcrypt
import pytest
import yaml

from kvgauge.exporter.http.addresses import is_local
from kvgauge.exporter.http.webconfig import load_web_config
from tests.support.certificates import Authority
from tests.support.prometheus import Prometheus, job
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run, tool
from tests.support.web import request

HASH = bcrypt.hashpw("pässword".encode(), bcrypt.gensalt(4)).decode()
TLS = {"cert_file": "server.crt", "key_file": "server.key"}
MUTUAL = TLS | {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.crt"}


@pytest.fixture
def authority(tmp_path):
    authority = Authority(tmp_path)
    authority.issue("server")
    return authority


def configure(folder, tls=None, users=None, **sections):
    path = folder / "web.yml"
    path.write_text(yaml.safe_dump({"tls_server_config": tls, "basic_auth_users": users, **sections}))
    return f"--web.config.file={path}"


def with_tls(**keys):
    return yaml.safe_dump({"tls_server_config": TLS | keys})


def status(sidecar, path, tls=None, login=None):
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
    return request("GET", f"http{'s' if tls else ''}://{sidecar.address}{path}", headers=headers, tls=tls).status


def test_every_page_needs_the_password_and_no_probe_does(tmp_path):
    with SidecarProcess(configure(tmp_path, users={"prom": HASH})) as sidecar:
        for path in ("/metrics", "/", "/api/v1/status"):
            logins = ["prom:pässword", None, "prom:wrong", "other:pässword", "prom:", "prom:pässword"]
            assert [status(sidecar, path, login=login) for login in logins] == [200, 401, 401, 401, 401, 200]
        assert sidecar.get("/metrics", Authorization="Basic !!").status == 401
        assert [status(sidecar, path) for path in ("/-/healthy", "/-/ready")] == [200, 200]
        assert "ssword" not in sidecar.log()


def test_client_certificates_and_the_kubelet_that_has_none(tmp_path, authority):
    stranger = Authority(tmp_path, "stranger").issue("intruder")
    with SidecarProcess(configure(tmp_path, MUTUAL)) as sidecar:
        assert status(sidecar, "/metrics", authority.client(*authority.issue("client"))) == 200
        assert status(sidecar, "/metrics", authority.client()) == 403
        assert status(sidecar, "/-/ready", authority.client()) == 200
        for tls in (authority.client(*stranger), None):
            with pytest.raises(OSError):
                status(sidecar, "/metrics", tls)


def test_the_lowest_tls_version_is_kept(tmp_path, authority):
    old = authority.client()
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with SidecarProcess(configure(tmp_path, TLS | {"min_version": "TLS13"})) as sidecar:
        assert status(sidecar, "/metrics", authority.client()) == 200
        with pytest.raises(OSError):
            status(sidecar, "/metrics", old)


def test_certificates_and_users_are_reloaded_and_a_broken_file_changes_nothing(tmp_path, authority):
    renewed = Authority(tmp_path, "renewed")
    certificate, key = renewed.issue("next")
    with SidecarProcess(configure(tmp_path, TLS, {"prom": HASH})) as sidecar:
        shutil.copy(certificate, tmp_path / "server.crt")  # Halfway: the key does not match yet.
        assert status(sidecar, "/metrics", authority.client(), "prom:pässword") == 200
        shutil.copy(key, tmp_path / "server.key")
        assert status(sidecar, "/metrics", renewed.client(), "prom:pässword") == 200

        configure(tmp_path, TLS, {"next": HASH})
        for _ in range(2):
            logins = ["next:pässword", "prom:pässword", None]
            assert [status(sidecar, "/metrics", renewed.client(), login) for login in logins] == [200, 401, 401]
            (tmp_path / "web.yml").write_text("")


def test_inline_certificates(tmp_path, authority):
    files = {"cert": "server.crt", "key": "server.key", "client_ca": "ca.crt"}
    inline = {key: (tmp_path / name).read_text() for key, name in files.items()}
    with SidecarProcess(configure(tmp_path, inline | {"client_auth_type": "RequireAndVerifyClientCert"})) as sidecar:
        assert status(sidecar, "/metrics", authority.client(*authority.issue("client"))) == 200
        assert status(sidecar, "/metrics", authority.client()) == 403
        assert "level=warn" not in sidecar.log()


def test_only_clients_with_an_allowed_name_get_in_even_if_the_list_is_lost(tmp_path, authority):
    allowed = ["prom.example", "ops@example.org", "spiffe://cluster/prom", "127.0.0.2", "::1"]
    clients = {
        "DNS:other.example,DNS:prom.example": 200,
        "email:ops@example.org": 200,
        "URI:spiffe://cluster/prom": 200,
        "IP:127.0.0.2": 200,
        "IP:::1": 200,
        "DNS:a.prom.example": 403,
        "DNS:*.example": 403,
    }
    # Every certificate has an allowed name as its common name, which does not count.
    contexts = {names: authority.client(*authority.issue("prom.example", names)) for names in clients}
    with SidecarProcess(configure(tmp_path, MUTUAL | {"client_allowed_sans": allowed})) as sidecar:
        for _ in range(2):
            assert {names: status(sidecar, "/metrics", tls) for names, tls in contexts.items()} == clients
            configure(tmp_path, MUTUAL)
        assert "turning off client_allowed_sans takes a restart" in sidecar.log()
        assert status(sidecar, "/-/ready", authority.client()) == 200


def agreed_cipher(sidecar, authority, ciphers=None, curve=None):
    """The suite that a handshake ends with, or None. A client that names ``ciphers`` speaks TLS 1.2."""
    client = authority.client()
    if ciphers:
        client.maximum_version = ssl.TLSVersion.TLSv1_2
        client.set_ciphers(ciphers)
    if curve:
        client.set_ecdh_curve(curve)
    with socket.create_connection(sidecar.address.split(":")) as plain:
        try:
            with client.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
                return secured.cipher()[0]
        except OSError:
            return None


def test_cipher_suites_and_their_order(tmp_path, authority):
    suites = ["TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "TLS_NEW"]
    chacha, aes = "ECDHE-ECDSA-CHACHA20-POLY1305", "ECDHE-ECDSA-AES128-GCM-SHA256"
    with SidecarProcess(configure(tmp_path, TLS | {"cipher_suites": suites})) as sidecar:
        assert "does not know TLS_NEW" in sidecar.log()
        assert agreed_cipher(sidecar, authority, f"{aes}:{chacha}") == chacha
        assert agreed_cipher(sidecar, authority, "ECDHE-ECDSA-AES256-GCM-SHA384") is None
        configure(tmp_path, TLS | {"cipher_suites": suites, "prefer_server_cipher_suites": False})
        assert agreed_cipher(sidecar, authority, f"{aes}:{chacha}") == aes
        configure(tmp_path, TLS | {"cipher_suites": ["TLS_AES_256_GCM_SHA384"]})
        assert (agreed_cipher(sidecar, authority, "ALL"), bool(agreed_cipher(sidecar, authority))) == (None, True)
        assert "does not limit the suites of TLS 1.3" in sidecar.log()


@pytest.mark.parametrize("exchange", ["ECDHE_ECDSA", "ECDHE_RSA", "RSA"])
@pytest.mark.parametrize("cipher", ["128_GCM_SHA256", "256_GCM_SHA384", "128_CBC_SHA", "256_CBC_SHA"])
def test_a_suite_is_the_one_that_openssl_knows_by_that_standard_name(tmp_path, authority, exchange, cipher):
    suite = f"TLS_{exchange}_WITH_AES_{cipher}"
    configure(tmp_path, TLS | {"cipher_suites": [suite]})
    offered = load_web_config(tmp_path / "web.yml").tls.context.get_ciphers()
    converted = subprocess.check_output([tool("openssl"), "ciphers", "-convert", suite], text=True).split()[-1]
    assert [each["name"] for each in offered if each["protocol"] != "TLSv1.3"] == [converted]


def test_no_curve_outside_curve_preferences_is_used(tmp_path, authority):
    curves = ["X25519", "prime256v1", "secp384r1", "secp521r1"]
    with SidecarProcess(configure(tmp_path, TLS)) as sidecar:
        for listed, usable in (
            (None, curves),
            (["X25519"], ["X25519"]),
            (["CurveP384"], ["secp384r1"]),
            (["CurveP521"], ["secp521r1"]),
            (["CurveP521", "CurveP256"], ["prime256v1"]),
        ):
            assert "is offered" not in sidecar.log()
            configure(tmp_path, TLS | {"curve_preferences": listed})
            assert [curve for curve in curves if agreed_cipher(sidecar, authority, curve=curve)] == usable
        assert "only CurveP256 is offered" in sidecar.log()


@pytest.mark.parametrize(
    ("keys", "warning", "anonymous"),
    [
        ({"min_version": "TLS10"}, "TLS12 is the lowest", 200),
        ({"cert": "left over"}, "cert is ignored, because cert_file", 200),
        ({"client_auth_type": "RequestClientCert"}, "keeps nobody out", 200),
        (MUTUAL | {"client_auth_type": "RequireAnyClientCert"}, "is taken as RequireAndVerifyClientCert", 403),
    ],
)
def test_what_is_harmless_or_stricter_than_written_is_warned_of(tmp_path, authority, keys, warning, anonymous):
    with SidecarProcess(configure(tmp_path, TLS | keys)) as sidecar:
        assert warning in sidecar.log()
        assert status(sidecar, "/metrics", authority.client()) == anonymous


@pytest.mark.parametrize("http2", [True, False])
def test_every_response_has_the_headers_and_http2_is_only_warned_of(tmp_path, http2):
    headers = {"X-Frame-Options": "deny", "Content-Security-Policy": "base-uri\n 'none'\n", "X-XSS-Protection": ""}
    flag = configure(tmp_path, users={"prom": HASH}, http_server_config={"http2": http2, "headers": headers})
    login = {"Authorization": f"Basic {base64.b64encode('prom:pässword'.encode()).decode()}"}
    with SidecarProcess(flag) as sidecar:
        answers = [sidecar.get(path, **login) for path in ("/", "/metrics", "/-/ready", "/lost")] + [sidecar.get("/")]
        assert ("http2 is ignored" in sidecar.log()) == http2
    assert [answer.status for answer in answers] == [200, 200, 200, 404, 401]
    for answer in answers:
        assert (answer.headers["X-Frame-Options"], answer.headers["X-XSS-Protection"]) == ("deny", None)
        assert answer.headers.get_all("Content-Security-Policy")[-1] == "base-uri 'none'"
    assert answers[0].headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_the_rate_limit_spares_probes_and_pushes_and_refills(tmp_path):
    with SidecarProcess(configure(tmp_path, rate_limit={"interval": "1h", "burst": 3})) as sidecar:
        assert [status(sidecar, "/metrics") for _ in range(5)] == [200, 200, 200, 429, 429]
        assert 3500 < int(sidecar.get("/").headers["Retry-After"]) <= 3600
        assert (status(sidecar, "/-/ready"), sidecar.push({"source": "a"}).status) == (200, 204)
        assert "over the rate_limit" in sidecar.log()
        configure(tmp_path, rate_limit={"interval": "50ms", "burst": 1})
        for _ in range(3):
            time.sleep(0.06)
            assert status(sidecar, "/metrics") == 200


@pytest.mark.parametrize(
    ("interval", "seconds"), [("1m30s", 90), (".5s", 0.5), ("500us", 0.0005), (10**9, 1), (0, None), ("0s", None)]
)
def test_the_interval_is_read_as_go_reads_it(tmp_path, interval, seconds):
    configure(tmp_path, rate_limit={"interval": interval, "burst": 2})
    assert load_web_config(tmp_path / "web.yml").rate_limit == (seconds and (pytest.approx(seconds), 2))


def test_prometheus_scrapes_over_tls_with_a_certificate_and_a_password(tmp_path, authority):
    certificate, key = authority.issue("prometheus")
    anonymous = {"ca_file": str(authority.file)}
    known = anonymous | {"cert_file": str(certificate), "key_file": str(key)}
    clients = {"right": (known, "pässword"), "password": (known, "wrong"), "certificate": (anonymous, "pässword")}
    with SidecarProcess(configure(tmp_path, MUTUAL, {"prom": HASH}), "--push.ttl=10m") as sidecar:
        sidecar.push({"source": "engine", "schedule": {"cache_usage": 0.5}})
        jobs = [
            job(
                sidecar.address,
                name=name,
                scheme="https",
                tls_config=tls,
                basic_auth={"username": "prom", "password": password},
            )
            for name, (tls, password) in clients.items()
        ]
        with Prometheus(tmp_path, *jobs) as prometheus:
            prometheus.wait_until(lambda: len(prometheus.query("up")) == 3 and prometheus.query("kvcache_usage_ratio"))
            assert [(labels["job"], value) for labels, value in prometheus.query("kvcache_usage_ratio")] == [
                ("right", 0.5)
            ]
            errors = {each["scrapePool"]: each["lastError"] for each in prometheus.api("targets")["activeTargets"]}
    assert "401" in errors["password"]
    assert "403" in errors["certificate"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("basic_auth_user: {prom: secret}", "unknown field `basic_auth_user`. The keys there are .*basic_auth_users"),
        ("tls_server_config: {allowed_sans: [a]}", "`allowed_sans` - at `tls_server_config`.*client_allowed_sans"),
        ("http_server_config: {http2: maybe}", "at `http_server_config.http2`. Choose true or false"),
        ("http_server_config: {headers: {Content-Length: 1}}", "cannot set Content-Length; it can set"),
        ("http_server_config: {headers: {X-Frame-Options: é}}", "X-Frame-Options must be printable ASCII"),
        ("http_server_config: {headers: {X-Frame-Options: never}}", "X-Frame-Options must be deny or sameorigin"),
        ("rate_limit: {interval: soon, burst: 1}", "rate_limit.interval must be a duration"),
        ("rate_limit: {interval: 1s}", "rate_limit.burst must be"),
        ("rate_limit: {interval: 1s, burst: 0}", "rate_limit.burst must be"),
        ("tls_server_config: {cert: secret, key: secret}", "tls_server_config.cert and .* begin the value with"),
        (with_tls(cipher_suites=["RC4"]), "does not know RC4; choose from TLS_ECDHE"),
        (with_tls(cipher_suites=["TLS_AES_128_GCM_SHA256"], max_version="TLS12"), "no suite of TLS 1.2"),
        (with_tls(curve_preferences=["P-256"]), "does not know P-256; choose from CurveP256"),
        (with_tls(client_allowed_sans=["a"]), "needs client_auth_type: RequireAndVerifyClientCert"),
        (with_tls(**MUTUAL, client_allowed_sans=[]), "allows nobody"),
        (with_tls(client_auth_type="RequireAnyClientCert"), "client_ca_file is missing"),
        (with_tls(client_auth_type="RequireAndVerifyClientCert", client_ca="secret"), "client_ca holds no PEM"),
        ("basic_auth_users: {prom: }", "basic_auth_users.prom must be a bcrypt hash"),
        ("basic_auth_users: secret", "got `str` - at `basic_auth_users`"),
        ("basic_auth_users: {prom: secret}", "basic_auth_users.prom must be a bcrypt hash"),
        ("basic_auth_users: {}\nbasic_auth_users: {}", "line 2 repeats the key basic_auth_users"),
        ("basic_auth_users:\n\tprom: x", "indent with spaces"),
        ("- a list", "got `array`"),
        ("tls_server_config: {cert_file: server.crt}", "key_file is missing"),
        ("tls_server_config: {cert_file: server.crt, key_file: gone.key}", "gone.key: No such file"),
        ("tls_server_config: {cert_file: server.crt, key_file: ca.key}", "its own unencrypted key"),
        (with_tls(client_ca_file="ca.crt"), "does nothing without"),
        (with_tls(max_version="TLS11"), "'TLS11' - at `tls_server_config.max_version`.*TLS12"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, authority, text, message):
    (tmp_path / "web.yml").write_text(text)
    with pytest.raises(ValueError, match=message) as refusal:
        load_web_config(tmp_path / "web.yml")
    assert "secret" not in str(refusal.value)


def test_a_bad_file_stops_start_up(tmp_path):
    listeners = ["--web.listen-address=127.0.0.1:0", "--push.listen-address=127.0.0.1:0"]
    result = run("serve", *listeners, configure(tmp_path, {"certs": "x"}))
    assert (result.returncode, "unknown field `certs`" in result.stderr) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "web.yml").write_text(f"\nbasic_auth_users:\n\n  no: {HASH}  ", encoding, newline="\r\n")
    assert load_web_config(tmp_path / "web.yml").users == {"no": HASH.encode()}


def test_a_file_that_guards_nothing_is_warned_of(tmp_path):
    (tmp_path / "web.yml").write_text("basic_auth_users:\n")
    with SidecarProcess(f"--web.config.file={tmp_path / 'web.yml'}") as sidecar:
        assert "open to all" in sidecar.log()


def test_the_push_token_guards_every_route_and_can_be_rotated(tmp_path):
    token = tmp_path / "token"
    token.write_text("first\n")
    with SidecarProcess(f"--push.token-file={token}") as sidecar:

        def push(authorization):
            return sidecar.push({"source": "engine"}, Authorization=authorization).status

        assert [push(each) for each in ("Bearer first", "Bearer firs", "first", "")] == [204, 401, 401, 401]
        assert request("GET", sidecar.reports_url).status == 401
        assert request("DELETE", f"{sidecar.reports_url}/engine").status == 401
        token.write_text("second")
        assert [push("Bearer first"), push("Bearer second")] == [401, 204]
        token.unlink()
        assert push("Bearer second") == 503
        assert sidecar.scrape().value("kvgauge_reports_refused_total", reason="unauthorized") == 5


@pytest.mark.parametrize(("host", "local"), [("127.0.0.1", True), ("0.0.0.0", False)])
def test_what_counts_as_loopback(host, local):
    with socket.socket() as never_listening:
        never_listening.bind((host, 0))
        assert is_local(never_listening) == local


@pytest.mark.parametrize(
    ("local", "token", "warned"), [(False, False, True), (False, True, False), (True, False, False)]
)
def test_an_open_push_listener_without_a_token_is_warned_of(tmp_path, local, token, warned):
    # The listener stays on loopback; only the sidecar's opinion of it changes.
    script = f"import kvgauge.exporter.app as s, kvgauge.cli as c; s.is_local = lambda _: {local}; c.main()"
    (tmp_path / "token").write_text("token")
    flags = [f"--push.token-file={tmp_path / 'token'}"] * token
    with SidecarProcess(*flags, program=(sys.executable, "-c", script)) as sidecar:
        sidecar.scrape()
        assert ("set --push.token-file" in sidecar.log()) == warned

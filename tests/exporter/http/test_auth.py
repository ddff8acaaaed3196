"""TLS, client certificates, passwords and the push token, against the real process."""

import base64
import shutil
import socket
import ssl
import sys

import bcrypt
import pytest
import yaml

from kvgauge.exporter.http.addresses import is_local
from kvgauge.exporter.http.webconfig import load_web_config
from tests.support.certificates import Authority
from tests.support.prometheus import Prometheus, job
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run
from tests.support.web import request

HASH = bcrypt.hashpw("pässword".encode(), bcrypt.gensalt(4)).decode()
TLS = {"cert_file": "server.crt", "key_file": "server.key"}
MUTUAL = TLS | {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.crt"}


@pytest.fixture
def authority(tmp_path):
    authority = Authority(tmp_path)
    authority.issue("server")
    return authority


def configure(folder, tls=None, users=None):
    path = folder / "web.yml"
    path.write_text(yaml.safe_dump({"tls_server_config": tls, "basic_auth_users": users}))
    return f"--web.config.file={path}"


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
        ("http_server_config: {http2: true}", "unknown field `http_server_config`. kvgauge supports"),
        ("tls_server_config: {cipher_suites: [a]}", "unknown field `cipher_suites` - at `tls_server_config`"),
        ("basic_auth_users: {prom: }", "basic_auth_users.prom must be a bcrypt hash"),
        ("basic_auth_users: secret", "got `str` - at `basic_auth_users`"),
        ("basic_auth_users: {prom: secret}", "basic_auth_users.prom must be a bcrypt hash"),
        ("basic_auth_users: {}\nbasic_auth_users: {}", "line 2 repeats the key basic_auth_users"),
        ("basic_auth_users:\n\tprom: x", "indent with spaces"),
        ("- a list", "got `array`"),
        ("tls_server_config: {cert_file: server.crt}", "key_file is missing"),
        ("tls_server_config: {cert_file: server.crt, key_file: gone.key}", "gone.key: No such file"),
        ("tls_server_config: {cert_file: server.crt, key_file: ca.key}", "its own unencrypted key"),
        (yaml.safe_dump({"tls_server_config": TLS | {"client_ca_file": "ca.crt"}}), "does nothing without"),
        (
            yaml.safe_dump({"tls_server_config": TLS | {"min_version": "TLS10"}}),
            "'TLS10' - at `tls_server_config.min_version`.*TLS12",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, authority, text, message):
    (tmp_path / "web.yml").write_text(text)
    with pytest.raises(ValueError, match=message) as refusal:
        load_web_config(tmp_path / "web.yml")
    assert "secret" not in str(refusal.value)


def test_a_bad_file_stops_start_up(tmp_path):
    listeners = ["--web.listen-address=127.0.0.1:0", "--push.listen-address=127.0.0.1:0"]
    result = run("serve", *listeners, configure(tmp_path, {"cert": "x"}))
    assert (result.returncode, "unknown field `cert`" in result.stderr) == (1, True)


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

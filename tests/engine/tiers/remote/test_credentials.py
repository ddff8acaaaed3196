"""TLS and passwords, and that no message repeats a credential."""

import logging
import traceback

import pytest

from kvgauge.engine import CacheConfig, ConfigError
from tests.engine.support import engine_for, feed, tiny, tokens
from tests.support.certificates import Authority
from tests.support.processes import wait_for
from tests.support.valkey import Valkey

PASSWORD = "hunter2-€"


@pytest.fixture(autouse=True)
def _nothing_logs_the_password(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert not [record for record in caplog.get_records("call") if "hunter2" in logging.Formatter().format(record)]


def reused_by_a_second_replica(**options):
    for _ in range(2):
        with engine_for(tiny(), 30, **options) as engine:
            reused = feed(engine, tiny(), tokens(21))
    assert "hunter2" not in repr(engine.report()) + repr(CacheConfig(**options))
    return reused


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tls_and_a_password_from_a_file(encoding, tmp_path):
    authority, file = Authority(tmp_path), tmp_path / "password"
    file.write_text(f"{PASSWORD}\r\n\r\n", encoding)
    with Valkey("--requirepass", PASSWORD, tls=authority.issue("valkey")) as valkey:
        url = f"{valkey.url}/1?ssl_ca_certs={authority.file}"
        assert reused_by_a_second_replica(remote_url=url, remote_password_file=file) == 20


@pytest.mark.parametrize(("trusted", "names"), [(False, "IP:127.0.0.1"), (True, "DNS:elsewhere")])
def test_a_certificate_is_checked(trusted, names, tmp_path, caplog):
    authority = Authority(tmp_path)
    with Valkey(tls=authority.issue("valkey", names)) as valkey:
        assert reused_by_a_second_replica(remote_url=valkey.url + trusted * f"?ssl_ca_certs={authority.file}") == 0
    assert "certificate verify failed" in caplog.text


def test_a_user_with_only_the_rights_that_the_manual_names():
    rights = ["on", ">hunter2", "~kvgauge:*", "+touch", "+mget", "+set"]
    with Valkey("--user", "default", "off", "--user", "engine", *rights) as valkey:
        assert reused_by_a_second_replica(remote_url=valkey.url.replace("//", "//engine:hunter2@")) == 20


def test_a_wrong_password_is_named_and_can_be_mended_in_its_file(tmp_path, quick_recovery, caplog):
    (file := tmp_path / "password").write_text("hunter2-old")
    with Valkey("--requirepass", PASSWORD) as valkey:
        with engine_for(tiny(), 30, remote_url=valkey.url, remote_password_file=file) as engine:
            feed(engine, tiny(), tokens(21))
            engine.flush()
            assert "check remote_password_file" in caplog.text
            file.write_text(PASSWORD)
            wait_for(lambda: feed(engine, tiny(), tokens(21)) and engine.report().remote.written_bytes)


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_server_that_repeats_the_password(protocol, caplog):
    with Valkey("--rename-command", "AUTH", "", "--rename-command", "HELLO", "") as valkey:
        url = valkey.url.replace("//", f"//:{'hunter2' * 40}@") + f"?protocol={protocol}"
        assert reused_by_a_second_replica(remote_url=url) == 0
    assert "unknown command" in caplog.text


@pytest.mark.parametrize(
    ("url", "file", "message"),
    [
        ("127.0.0.1:6379", None, "write redis://HOST:PORT"),
        ("http://:hunter2@127.0.0.1", None, "write redis://HOST:PORT"),
        ("redis://", None, "write redis://HOST:PORT"),
        ("redis://:hunter2/x@127.0.0.1", None, "write redis://HOST:PORT"),
        ("redis://hunter2:1#x@127.0.0.1", None, "write redis://HOST:PORT"),
        ("unix://:a/hunter2@/socket", None, "write redis://HOST:PORT"),
        ("rediss://:hunter2@127.0.0.1?ssl_ca_certs=/no/ca.crt", None, "cannot read /no/ca.crt: check ssl_ca_certs"),
        ("redis://:hunter2@127.0.0.1?colour=red", None, "refuses: .*colour"),
        ("redis://:hunter2@127.0.0.1", "x", "drop one of them"),
        ("redis://127.0.0.1", "\n", "is empty"),
        ("redis://127.0.0.1", False, "remote_password_file: cannot read"),
    ],
)
def test_bad_options_are_refused_at_the_start(url, file, message, tmp_path):
    if file:
        (tmp_path / "password").write_text(file)
    with pytest.raises(ConfigError, match=message) as raised:
        engine_for(tiny(), 30, remote_url=url, remote_password_file=None if file is None else tmp_path / "password")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))

"""Fetching an engine's page: what goes wrong, and what must never leak."""

import gzip
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.certificates import Authority
from tests.support.processes import closed_port
from tests.support.sidecar import SidecarProcess
from tests.support.upstream import FakeUpstream, capture

PAGE = capture("vllm-0.32.0", "4-mid-pressure-b")
USAGE = "kvcache_usage_ratio"


@pytest.fixture(scope="module")
def pair():
    flags = ["--upstream.timeout", "1s", "--upstream.max-size", "1MiB", "--log.level", "debug"]
    with FakeUpstream() as upstream, SidecarProcess("--upstream", f"main={upstream.url}", *flags) as sidecar:
        yield upstream, sidecar


def silent(request):
    request.rfile.read(1)  # Until the sidecar hangs up.


def dripping(request):
    request.answer(200, PAGE, Content_Length=None)
    while not threading.Event().wait(0.05):
        request.wfile.write(b"# more\n")


def endless(request):
    request.answer(200, PAGE, Content_Length=None)
    while True:
        request.wfile.write(b"# more\n" * 1000)


def renamed(request):
    request.answer(302, Location=f"http://localhost:{request.server.server_port}/metrics")


HALF = PAGE[: PAGE.index("vllm:kv_cache_usage_perc{")]
_PACKER = zlib.compressobj(wbits=31)
UNFINISHED = _PACKER.compress(HALF.encode()) + _PACKER.flush(zlib.Z_SYNC_FLUSH)
FAULTS = {
    "silent": (silent, "unreachable", "within 1s"),
    "dripping": (dripping, "unreachable", "within 1s"),
    "endless": (endless, "invalid", "over 1 MiB"),
    "bomb": (lambda r: r.answer(200, gzip.compress(b"#" * 2**26), Content_Encoding="gzip"), "invalid", "over 1 MiB"),
    "gzip without its end": (lambda r: r.answer(200, UNFINISHED, Content_Encoding="gzip"), "invalid", "cut short"),
    "damaged gzip": (lambda r: r.answer(200, UNFINISHED[:10] + b"\xff" * 99), "invalid", "damaged"),
    "html": ("<!doctype html><title>Sign in</title>", "invalid", "HTML"),
    "json": ('[{"kvCacheStats": {}}]', "invalid", "/prometheus/metrics"),
    "empty": ("", "invalid", "empty"),
    "binary": (lambda r: r.answer(200, b"\x89PNG\xff"), "invalid", "UTF-8"),
    "short of its length": (lambda r: r.answer(200, HALF, Content_Length=len(PAGE)), "invalid", "cut short"),
    "cut in the labels": (HALF + 'vllm:kv_cache_usage_perc{engine="0', "invalid", "cut short"),
    "cut in a value": (HALF + "vllm:kv_cache_usage_perc 0.", "invalid", "cut short"),
    "no EOF": (lambda r: r.answer(200, HALF, Content_Type="application/openmetrics-text"), "invalid", "cut short"),
    "another program": ("node_load1 0.5\n", "unsupported", "no metric of"),
    "500": (lambda r: r.answer(500), "unreachable", "HTTP 500"),
    "404": (None, "unreachable", "--enable-metrics"),
    "501": (lambda r: r.answer(501), "disabled", "--metrics"),
    "hangs up": (lambda r: None, "unreachable", "closed the connection"),
    "loop": (lambda r: r.answer(302, Location="/metrics"), "unreachable", "loop"),
    "another host": (renamed, "unreachable", "another host"),
}


@pytest.mark.parametrize(("route", "reason", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_reads_down_with_a_reason_and_no_old_value(pair, route, reason, message):
    upstream, sidecar = pair
    upstream.routes = {"/metrics": PAGE}
    assert sidecar.scrape().value(USAGE) == pytest.approx(60 / 63)
    upstream.routes = {"/metrics": route}
    page = sidecar.scrape()
    assert (page.value("kvcache_source_up"), page.reason("usage")) == (0, reason)
    names = {"kvcache_source_up", "kvcache_signal_absent", "kvcache_source_last_report_timestamp_seconds"}
    assert {each.name for each in page.find(source="main")} == names
    assert message in sidecar.log().splitlines()[-1]


def test_a_gzip_page(pair):
    upstream, sidecar = pair
    upstream.routes = {
        "/metrics": lambda request: request.answer(200, gzip.compress(PAGE.encode()), Content_Encoding="gzip")
    }
    assert sidecar.scrape().value(USAGE) == pytest.approx(60 / 63)


def test_one_workers_server_info_does_not_stand_for_a_routers_other_workers():
    page = "".join(f'sglang_token_usage{{worker_addr="w{number}"}} {number / 256}\n' for number in range(256))
    with FakeUpstream(page) as upstream, SidecarProcess(f"--upstream=main={upstream.url}") as sidecar:
        assert sidecar.scrape().by("dp_rank", USAGE) == {f"w{number}": number / 256 for number in range(256)}
    assert upstream.asked("/server_info") == []


def test_a_refused_upstream_is_logged_once_and_the_probes_pass():
    with closed_port() as port, SidecarProcess("--upstream", f"main=http://127.0.0.1:{port}/metrics") as sidecar:
        assert [sidecar.scrape().reason("usage") for _ in range(3)] == ["unreachable"] * 3
        assert sidecar.get("/-/ready").status == 200
        assert sidecar.log().count("connection refused") == 1


def test_all_upstreams_are_read_at_once():
    together = threading.Barrier(3)

    def page(request):
        together.wait(20)
        request.answer(200, PAGE)

    with FakeUpstream(page) as upstream:
        flags = [f"--upstream={name}={upstream.url}" for name in "abc"]
        with SidecarProcess(*flags, "--upstream.timeout=20s") as sidecar:
            assert sidecar.scrape().by("source", "kvcache_source_up") == dict.fromkeys("abc", 1)


def test_a_scrape_keeps_its_own_deadline_and_simultaneous_ones_share_a_fetch():
    release = threading.Event()

    def held(request):
        release.wait(60)
        request.answer(200, PAGE)

    with (
        FakeUpstream(held) as upstream,
        SidecarProcess(f"--upstream=main={upstream.url}", "--upstream.timeout=60s") as sidecar,
    ):
        with ThreadPoolExecutor() as pool:
            patient = [pool.submit(sidecar.scrape) for _ in range(3)]
            hasty = [sidecar.scrape(X_Prometheus_Scrape_Timeout_Seconds="0.5") for _ in range(2)]
            release.set()
        assert [page.value("kvcache_source_up") for page in hasty] == [0, 0]
        assert [each.result().value("kvcache_source_up") for each in patient] == [1, 1, 1]
        assert len(upstream.asked("/metrics")) == 1


def test_a_token_is_read_afresh_and_is_neither_redirected_nor_logged(tmp_path):
    token = tmp_path / "token"
    token.write_bytes(b"\xef\xbb\xbffirst-secret\r\n")
    with FakeUpstream(PAGE) as other, FakeUpstream(PAGE) as upstream:
        flags = [f"--upstream=main={upstream.url}?key=query-secret", f"--upstream.token-file=main={token}"]
        with SidecarProcess(*flags, "--log.level=debug") as sidecar:
            sidecar.scrape()
            token.write_text("second-secret")
            upstream.routes["/metrics"] = lambda request: request.answer(307, Location=other.url)
            assert sidecar.scrape().value("kvcache_source_up") == 1
            other.routes["/metrics"] = lambda request: request.answer(401)
            shown = sidecar.scrape().text + sidecar.get("/").text + sidecar.get("/api/v1/status").text + sidecar.log()
    assert [headers["Authorization"] for _, headers in upstream.requests][:2] == [
        "Bearer first-secret",
        "Bearer second-secret",
    ]
    assert {headers["Authorization"] for _, headers in other.requests} == {None}
    assert "HTTP 401; give a token file" in shown
    assert "secret" not in shown


def test_a_password_in_the_url_is_sent_and_never_shown():
    with FakeUpstream(lambda request: request.answer(403)) as upstream:
        with SidecarProcess("--upstream", "main=" + upstream.url.replace("//", "//me:secret@")) as sidecar:
            assert "secret" not in sidecar.get("/").text + sidecar.log()
        assert upstream.asked("/metrics")[0]["Authorization"] == "Basic bWU6c2VjcmV0"


def test_tls_needs_the_right_authority(tmp_path):
    authority, stranger = Authority(tmp_path), Authority(tmp_path, "stranger")
    with FakeUpstream(PAGE, tls=authority.server()) as upstream:
        flags = [f"--upstream={name}={upstream.url}" for name in ("right", "wrong", "none")]
        flags += [f"--upstream.ca-file=right={authority.file}", f"--upstream.ca-file=wrong={stranger.file}"]
        with SidecarProcess(*flags) as sidecar:
            assert sidecar.scrape().by("source", "kvcache_source_up") == {"right": 1, "wrong": 0, "none": 0}
            assert "certificate is not trusted" in sidecar.log()
        with SidecarProcess(*flags, env={"SSL_CERT_FILE": str(authority.file)}) as sidecar:  # As the system's own.
            assert sidecar.scrape().by("source", "kvcache_source_up") == {"right": 1, "wrong": 0, "none": 1}


def test_an_upstreams_name_cannot_be_pushed(pair):
    _, sidecar = pair
    assert sidecar.push({"source": "main"}).status == 409
    assert sidecar.push({"source": "main-2"}).status == 204


def test_server_info_is_read_rarely_and_only_for_known_fields():
    with FakeUpstream().show("sglang-1.0.1", "5-after-pressure") as upstream:
        del upstream.routes["/server_info"]
        upstream.routes["/get_server_info"] = '{"api_key": "secret", "version": "0.4.9", "disable_radix_cache": false}'
        with SidecarProcess(f"--upstream=main={upstream.url}", "--log.level=debug") as sidecar:
            pages = [sidecar.scrape() for _ in range(5)]
            assert "secret" not in pages[-1].text + sidecar.get("/").text + sidecar.log()
    assert pages[-1].find("kvcache_source_info", version="0.4.9", prefix_cache_backend="radix")
    assert len(upstream.asked("/get_server_info")) == 1


def test_a_hung_server_info_costs_only_its_own_labels():
    with FakeUpstream().show("sglang-1.0.1", "4-mid-pressure-b") as upstream:
        upstream.routes["/server_info"] = silent
        with SidecarProcess(f"--upstream=main={upstream.url}") as sidecar:
            assert sidecar.scrape().value(USAGE) == 1334 / 2048

"""Discovery from a file: its forms, its faults, and engines that come and go."""

import json
import threading

import pytest
import yaml

from kvgauge.exporter.discovery.file import FileDiscovery
from tests.support.events import batch, stored, vllm_page
from tests.support.fleet import QUICKLY, BindingVllm, FileSidecar, group, scrape_when, scrape_with, status_of
from tests.support.processes import closed_port
from tests.support.prometheus import Prometheus, job, lint
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run
from tests.support.upstream import FakeUpstream

SUCCESS, QUERIES = "kvgauge_discovery_success", "kvcache_prefix_query_tokens_total"
GROUPS = [
    {"targets": ["a.example:8000", "[fd00::5]:80"], "labels": {"events": 5557, "team": "x", "source": ""}},
    {
        "targets": ["b.example:8443"],
        "labels": {
            "source": "bé",
            "__scheme__": "https",
            "__metrics_path__": "/v1/metrics",
            "events": "tcp://c.example:5557",
            "events_replay": "tcp://*:5558",
        },
    },
    {"targets": []},
]


def listed(path):
    return [(each.source, str(each.url), each.events, each.events_replay) for each in FileDiscovery(path).engines]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(GROUPS, indent="\t", ensure_ascii=False)),
        ("a.yml", yaml.safe_dump(GROUPS, allow_unicode=True)),
        ("targets", json.dumps(GROUPS)),
    ],
    ids=["json", "yaml", "no suffix"],
)
def test_every_form_of_the_file_gives_the_same_engines(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert listed(tmp_path / name) == [
        ("a.example:8000", "http://a.example:8000/metrics", "tcp://a.example:5557", None),
        ("[fd00::5]:80", "http://[fd00::5]/metrics", "tcp://[fd00::5]:5557", None),
        ("bé", "https://b.example:8443/v1/metrics", "tcp://c.example:5557", "tcp://b.example:5558"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "", "it is empty; write []"),
        ("a.json", '[{"targets": ["a:1"', "not whole, valid JSON"),
        ("a.json", '{"targets": ["a:1"]}', "not a list of target groups"),
        ("a.json", '[{"targets": ["a:1"], "label": {}}]', "unknown field `label`"),
        ("a.yml", "- targets: [a:1\n", "not whole, valid YAML"),
        pytest.param("a.yml", "[" * 1000, "nested too deeply", id="deep"),
        ("a.yml", "- targets:\n", "nothing after targets"),
        ("a.yml", "- targets:\n  - 127.0.", "is not HOST:PORT"),
        ("a.yml", "- targets: ['http://me:secret@a:1/metrics']", "'a:1/metrics' is not HOST:PORT"),
        ("a.yml", "- targets: ['a:70000']", "is not HOST:PORT"),
        ("a.yml", "- targets: ['[1:2]:80']", "valid host"),
        ("a.yml", "- {targets: ['a:1'], labels: {__scheme__: ftp}}", "http or https"),
        ("a.json", '[{"targets": ["a:1"], "labels": {"source": 1.10}}]', "put its value in quotes"),
        ("a.yml", "- {targets: ['a:1'], labels: {events: 'udp://a:1'}}", "write a port, or an endpoint"),
        ("a.yml", f"- {{targets: ['a:1'], labels: {{source: {'a' * 257}}}}}", "over 256 characters"),
        ("a.yml", r"""- {targets: ['a:1'], labels: {source: "x\ud800y"}}""", "half of a surrogate pair"),
    ],
)
def test_a_bad_file_is_refused_with_the_fix(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="for --discovery") as refusal:
        listed(tmp_path / name)
    assert message in str(refusal.value)


@pytest.mark.parametrize("text", ["010", "12:30", "1.10", "yes", "2024-13-45", "!!bool maybe", "!!timestamp today"])
def test_a_label_in_yaml_is_the_text_that_was_typed(tmp_path, text):
    (path := tmp_path / "a.yml").write_text(f"- targets: ['a:1']\n  labels:\n    source: {text}\n")
    assert FileDiscovery(path).engines[0].source == text.rpartition(" ")[2]


def test_a_missing_file_stops_the_start(tmp_path):
    result = run("serve", f"--discovery.file={tmp_path}/none.json", "--web.listen-address=127.0.0.1:0")
    assert (result.returncode, "none.json: No such file" in result.stderr) == (1, True)


def test_engines_come_and_go_and_leave_nothing_behind(tmp_path):
    with BindingVllm() as first, BindingVllm() as second, FileSidecar(tmp_path, group(first.web)) as sidecar:
        first.publisher.wait_for_subscriber()
        sidecar.list(group(first.web), group(second.web, "b"))
        second.publisher.wait_for_subscriber()
        second.publisher.send(batch(0, stored(1, 2)))
        page = scrape_when(sidecar, lambda page: page.value("kvcache_tier_blocks", source="b") == 2)
        assert page.by("source", "kvcache_source_up") == {first.web.address: 1, "b": 1}
        assert (page.value("kvgauge_discovery_targets", mechanism="file"), lint(page.text)) == (2, (0, ""))
        sidecar.list(group(first.web))
        second.publisher.wait_for_subscriber(leaving=True)
        assert sidecar.scrape().find(source="b") == []
        assert len(first.web.asked("/kv_event_sources")) == 1, "a change of the file disturbed another engine"
        assert (sidecar.stop(), "level=WARN" in sidecar.log(), "level=ERROR" in sidecar.log()) == (0, False, False)


def test_a_broken_or_missing_file_keeps_the_last_targets_and_says_so(tmp_path):
    with FakeUpstream(vllm_page()) as upstream, FileSidecar(tmp_path, group(upstream, "a")) as sidecar:
        scrape_with(sidecar, {"a": 1})
        whole = sidecar.file.read_text()
        for damage, cause in (
            (lambda: sidecar.file.write_text(whole[:20]), "not whole, valid JSON"),
            (lambda: sidecar.file.write_text(""), "it is empty"),
            (sidecar.file.unlink, "No such file"),
        ):
            damage()
            page = scrape_when(sidecar, lambda page: page.value(SUCCESS) == 0)
            assert page.by("source", "kvcache_source_up") == {"a": 1}
            for said in (sidecar.log(), sidecar.get("/").text, " ".join(run("doctor", sidecar.web).stdout.split())):
                assert cause in said
                assert "The last targets are kept" in said
            sidecar.file.write_text(whole)
            scrape_when(sidecar, lambda page: page.value(SUCCESS) == 1)
        assert "warnings" not in status_of(sidecar)
        sidecar.list()
        scrape_with(sidecar, {})


def test_a_config_map_that_swaps_its_link_is_read_again(tmp_path):
    def publish(version, source):
        (tmp_path / version).mkdir()
        (tmp_path / version / "targets.yaml").write_text(yaml.safe_dump([group(upstream, source)]))
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    with FakeUpstream(vllm_page()) as upstream:
        publish("..1", "a")
        (tmp_path / "targets.yaml").symlink_to("..data/targets.yaml")
        with SidecarProcess(f"--discovery.file={tmp_path}/targets.yaml") as sidecar:
            scrape_with(sidecar, {"a": 1})
            publish("..2", "b")
            scrape_with(sidecar, {"b": 1})


def test_a_name_has_one_owner_and_each_clash_is_named(tmp_path):
    with FakeUpstream(vllm_page(queries=1)) as owner, FakeUpstream(vllm_page(queries=2)) as rival:
        flags = [f"--upstream=flag={owner.url}", "--push.expect=job", QUICKLY]
        with FileSidecar(tmp_path, group(owner, "twice"), flags=flags) as sidecar:
            sidecar.push({"source": "pushed"})
            sidecar.list(*(group(rival, name) for name in ("flag", "job", "twice", "pushed")), group(owner, "twice"))
            page = scrape_when(sidecar, lambda page: page.value(QUERIES, source="pushed"))
            assert page.by("source", QUERIES) == {"flag": 1, "twice": 1, "pushed": 2}
            assert page.value("kvgauge_discovery_skipped_targets") == 3
            for taken_by in ("an --upstream", "--push.expect", f"the engine at {owner.address}"):
                assert sidecar.log().count(f"belongs to {taken_by}") == 1
                assert any(f"belongs to {taken_by}" in warning for warning in status_of(sidecar)["warnings"])
            assert "pushed under that name are refused" in sidecar.log()
            assert "discovered engine" in sidecar.push({"source": "pushed"}).json()["error"]
            sidecar.list()
            sidecar.wait_until(lambda: sidecar.push({"source": "pushed"}).status == 204)


def test_a_scrape_reads_no_page_and_a_starting_engine_is_seen_long_before_its_interval(tmp_path):
    with FakeUpstream(lambda request: request.answer(503)) as upstream:
        with FileSidecar(tmp_path, group(upstream, "a"), flags=["--discovery.interval=10000m"]) as sidecar:
            assert scrape_with(sidecar, {"a": 0}).reason("usage") == "unreachable"
            upstream.routes["/metrics"] = vllm_page()
            scrape_with(sidecar, {"a": 1})
            asked = len(upstream.asked("/metrics"))
            assert [sidecar.scrape().value(QUERIES) for _ in range(3)] == [1000] * 3
            assert len(upstream.asked("/metrics")) == asked


def test_an_engine_that_stops_answering_reads_down_with_no_old_value(tmp_path):
    with FakeUpstream(vllm_page()) as upstream, closed_port() as port:
        groups = group(upstream, "a"), {"targets": [f"127.0.0.1:{port}"], "labels": {"source": "closed"}}
        with FileSidecar(tmp_path, *groups, flags=[QUICKLY, "--upstream.timeout=500ms"]) as sidecar:
            scrape_with(sidecar, {"a": 1, "closed": 0})
            upstream.routes["/metrics"] = lambda request: request.rfile.read(1)
            page = scrape_with(sidecar, {"a": 0, "closed": 0})
    assert (page.find(QUERIES), page.reason("usage", source="a")) == ([], "unreachable")


def test_after_a_pause_of_the_sidecar_an_old_reading_is_absent_and_the_engine_is_not_down(tmp_path):
    asked, release = threading.Event(), threading.Event()

    def held(request):
        asked.set()
        release.wait(60)
        request.answer(200, vllm_page())

    with FakeUpstream(vllm_page()) as upstream:
        with FileSidecar(tmp_path, group(upstream, "a"), flags=[QUICKLY, "--upstream.timeout=3s"]) as sidecar:
            scrape_with(sidecar, {"a": 1})
            upstream.routes["/metrics"] = held
            assert asked.wait(30)
            with sidecar.frozen():
                release.wait(3.7)  # Longer than both the timeout and a reading's life.
            page, [found] = sidecar.scrape(), status_of(sidecar)["sources"]
            release.set()
            scrape_with(sidecar, {"a": 1})
            assert "is down" not in sidecar.log()
    assert (page.find(QUERIES), page.find("kvcache_source_up"), page.reason("usage")) == ([], [], "stale")
    assert (found["unread"], "not the upstream's fault" in found["warnings"][0]) == (True, True)


def test_an_engine_that_leaves_and_returns_adds_nothing_to_a_rate(tmp_path):
    counters = (QUERIES, "kvcache_tier_stored_blocks_total")
    with BindingVllm(vllm_page(queries=10**9)) as engine, FileSidecar(tmp_path, group(engine.web, "a")) as sidecar:
        engine.publisher.wait_for_subscriber()
        engine.publisher.send(batch(0, stored(*range(50))))
        scrape_when(sidecar, lambda page: page.value(counters[1]) == 50)
        with Prometheus(tmp_path, job(sidecar.address)) as prometheus:
            prometheus.wait_until(lambda: prometheus.values(counters[1]) == [50])
            sidecar.list()
            prometheus.wait_until(lambda: not prometheus.values('{source="a"}'))
            sidecar.list(group(engine.web, "a"))
            prometheus.wait_until(lambda: prometheus.values("kvcache_tier_blocks") == [50])
            assert [prometheus.values(f"increase({name}[10m])") for name in counters] == [[0], [0]]

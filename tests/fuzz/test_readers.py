"""The fuzzer's targets in a quick, seeded form."""

import random

import pytest

from tests.fuzz.mutations import mutate
from tests.fuzz.targets import TARGETS
from tests.support.sidecar import SidecarProcess

# The readers that face the network, and have the most code behind them, get more than the usual number of inputs.
INPUTS = dict.fromkeys(("report-json", "report-msgpack", "page", "event-batch"), 300)


def inputs(seeds, count):
    chance = random.Random(0)
    return (mutate(chance.choice(seeds), chance) for _ in range(count))


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_breaks_a_reader(name, tmp_path):
    with TARGETS[name](tmp_path) as (read, seeds):
        assert all(map(read, seeds))
        outcomes = {read(data) for data in inputs(seeds, INPUTS.get(name, 80))}
    assert False in outcomes, "no input was refused"


DEEP = b"[" * 2000 + b"]" * 2000
POD_WITH_A_BAD_PORT = (
    b'{"metadata": {"name": "a"}, "status": {"podIP": "127.0.0.1"}, '
    b'"spec": {"containers": [{"name": "a", "ports": [{"name": "http", "containerPort": 65536}]}]}}'
)
# Inputs that once ended in another error than the reader's own.
FOUND = [
    ("push-answer", b'{"other": %s}' % DEEP),
    ("kubernetes-api", b'{"items": 1}'),
    ("kubernetes-api", b'{"metadata": {"resourceVersion": "1"}, "items": [%s]}' % POD_WITH_A_BAD_PORT),
    ("model-config", b'{"hidden_size": %s}' % (b"9" * 5000)),
    ("recording", b"\xfd7zXZ\0"),
    ("lmcache-adapter", DEEP),
]


@pytest.mark.parametrize(("name", "data"), FOUND, ids=[name for name, _ in FOUND])
def test_an_input_that_the_fuzzer_found_is_refused(name, data, tmp_path):
    with TARGETS[name](tmp_path) as (read, _):
        assert not read(data)


def test_no_body_gets_a_500_from_a_real_sidecar(tmp_path):
    with SidecarProcess() as sidecar, TARGETS["report-msgpack"](tmp_path) as (_, seeds):
        statuses = {sidecar.push(body, Content_Type="application/msgpack").status for body in inputs(seeds, 150)}
        assert statuses == {200, 204, 400}
        assert set(sidecar.scrape().by("collector", "kvgauge_scrape_collector_success").values()) == {1}
        assert [sidecar.get(path).status for path in ("/", "/api/v1/status")] == [200, 200]
        assert sidecar.reports()

"""The fuzzer's targets in a quick, seeded form. Changing whole values reaches further than changing bytes does."""

import re

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.sidecar_readers import TARGETS, small_report
from tests.support.reports import NAMES
from tests.support.sidecar import SidecarProcess

NUMBERS = st.sampled_from([0, 1, -1, 0.5, 2**63, 2**64 - 1, 1e308, 5e-324]) | st.floats() | st.integers(-300, 300)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | NAMES | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
WORDS = st.sampled_from(
    ["0", "-1", "NaN", "+Inf", "1e308", "1e-320", "9" * 30, "0.5", "None", "", "²", "٣", "\\n", "1e999"]
)


@st.composite
def damaged(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([0, 1, 1, 8, len(data)]))] = draw(st.binary(max_size=4))
    return bytes(data)


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places(tree[key])


@st.composite
def altered(draw, seeds):
    tree = msgspec.msgpack.decode(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(1, 3))):
        holder, key = draw(st.sampled_from(list(places(tree))))
        holder[key] = draw(NUMBERS | VALUES)
    return tree


@st.composite
def reworded(draw, seeds):
    """A page with other values, and other values of labels."""
    parts = re.split(r'((?<==")[^"\n]*(?=")|(?<= )[-+.\de]+(?=\n))', draw(st.sampled_from(seeds)).decode())
    for _ in range(draw(st.integers(1, 30))):
        parts[1 + 2 * draw(st.integers(0, len(parts) // 2 - 1))] = draw(WORDS)
    return "".join(parts).encode()


MEANINGFUL = {
    "json": lambda _: altered(TARGETS["msgpack"][1]).map(msgspec.json.encode),
    "msgpack": lambda seeds: altered(seeds).map(msgspec.msgpack.encode),
    "page": reworded,
    "events": lambda seeds: altered(seeds).map(msgspec.msgpack.encode),
}


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_breaks_a_reader_or_the_scrape(name):
    target, seeds = TARGETS[name]
    assert all(map(target, seeds))
    outcomes = set()

    @settings(max_examples=400)
    @given(damaged(seeds) | MEANINGFUL[name](seeds))
    def check(data):
        outcomes.add(target(data))

    check()
    assert outcomes == {True, False}


def test_no_body_gets_a_500_from_a_real_sidecar():
    seeds, statuses = [msgspec.msgpack.encode(small_report())], set()
    with SidecarProcess() as sidecar:

        @settings(max_examples=150)
        @given(damaged(seeds) | MEANINGFUL["msgpack"](seeds))
        def check(body):
            statuses.add(sidecar.push(body, Content_Type="application/msgpack").status)

        check()
        assert statuses == {200, 204, 400}
        assert set(sidecar.scrape().by("collector", "kvgauge_scrape_collector_success").values()) == {1}
        assert [sidecar.get(path).status for path in ("/", "/api/v1/status")] == [200, 200]
        assert sidecar.reports()

"""Damaged traces and model configs give a result or a message, and never another error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.forecast.model_size import token_bytes
from tests.forecast.traces.support import letter_tokenizer, replay
from tests.fuzz.test_sidecar_readers import damaged, places
from tests.support.tools import ROOT

FIXTURES = ROOT / "tests/fixtures"
SEEDS = sorted({*FIXTURES.glob("traces/*"), *FIXTURES.glob("configs/*")} - {FIXTURES / "configs/bytes-compressed.json"})
ODD_VALUES = st.sampled_from(
    [None, True, False, 0, 1, -1, 0.5, 2**70, float("nan"), "", "a", "\ud83d", [], [[]], [1], ["a"], {}, {"a": {}}]
)


@st.composite
def with_odd_values(draw, seed):
    records = [json.loads(line) for line in seed.splitlines()[:5]]
    for _ in range(draw(st.integers(1, 3))):
        named = [(holder, key) for holder, key in places(records) if isinstance(key, str) or key == 0]
        holder, key = draw(st.sampled_from(named))
        holder[key] = json.loads(json.dumps(draw(ODD_VALUES)))
    return "\n".join(map(json.dumps, records)).encode()


@pytest.mark.parametrize("seed", SEEDS, ids=lambda path: path.name)
def test_no_input_breaks_a_reader(tmp_path, seed):
    path, outcomes = tmp_path / "input", set()

    @settings(max_examples=100)
    @given(damaged([seed.read_bytes()]) | with_odd_values(seed.read_bytes()))
    def check(data):
        path.write_bytes(data)
        try:
            token_bytes(path, None) if seed.parent.name == "configs" else replay(path, load_tokenizer=letter_tokenizer)
        except ValueError as error:
            assert type(error) is ValueError
            assert str(path) in str(error) or "the trace" in str(error)
            outcomes.add(False)
        else:
            outcomes.add(True)

    check()
    assert outcomes == {True, False}

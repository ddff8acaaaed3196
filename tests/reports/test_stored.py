"""Reports as released senders write them. The samples are never rewritten."""

import json
from pathlib import Path

import pytest

from kvgauge.reports import decode, encode

SAMPLES = Path(__file__).with_name("samples")


def read(name):
    report, warnings = decode((SAMPLES / name).read_bytes(), name.rpartition(".")[2])
    assert warnings == []
    return json.loads(encode(report))


@pytest.mark.parametrize("name", ["v1-full.json", "v1-full.msgpack"])
def test_every_field_of_the_first_release_is_read(name):
    assert {"final": False} | read(name) == json.loads((SAMPLES / "v1-full.json").read_text())


def test_the_spellings_of_rust_senders_are_read():
    assert read("v1-from-rust.json") == {
        "source": "worker-0",
        "final": True,
        "schedule": {"cache_usage": 0, "total_blocks": 64, "free_blocks": 0},
        "residency": {"transfer_wait": 1.5, "imported_buffered_shards": 2, "per_layer": []},
    }

"""NVML's readings in the engine's report, with a reader and a card that stand in for the real ones."""

import gc
import queue
import threading
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import asdict

from kvgauge.engine.telemetry import gpu
from kvgauge.reports.types import GpuReport
from tests.engine.support import build, engine_for, feed, tiny, tokens

FIRST, SECOND = "11111111-aaaa-bbbb-cccc-dddddddddddd", "22222222-aaaa-bbbb-cccc-dddddddddddd"
READINGS = {f"GPU-{FIRST}": GpuReport(memory_used_bytes=1), f"GPU-{SECOND}": GpuReport(memory_used_bytes=2)}


class FakeGpuReader:
    """Each read hangs until the test answers it."""

    def __init__(self):
        self.asked, self.answers = queue.Queue(), queue.Queue()

    def read(self, wait, uuids):
        self.asked.put(threading.current_thread())
        if isinstance(answer := self.answers.get(timeout=60), Exception):
            raise answer
        return {uuid: asdict(reading) for uuid, reading in answer.items() if uuid in uuids}

    def answer(self, readings):
        """Returns once the next read has begun, and so this one has been taken in."""
        self.answers.put(readings)
        self.asked.get(timeout=60)


@pytest.fixture
def on_card(monkeypatch):
    """An engine on the CPU whose watch is told of a CUDA device; ``visible`` is what CUDA numbers 0, 1, ..."""

    def start(visible, index=0):
        reader = FakeGpuReader()
        monkeypatch.setattr(gpu, "GpuReader", lambda: reader)
        monkeypatch.setattr(gpu, "INTERVAL", 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card: SimpleNamespace(uuid=visible[card.index]))
        monkeypatch.setattr("kvgauge.engine.engine.GpuMonitor", lambda _: gpu.GpuMonitor(torch.device("cuda", index)))
        engine = engine_for(tiny(), 4)
        return engine, reader, reader.asked.get(timeout=60) if visible else None

    return start


@pytest.mark.parametrize(
    ("visible", "index", "card"),
    [([SECOND], 0, SECOND), ([SECOND, FIRST], 0, SECOND), ([SECOND, FIRST], 1, FIRST), ([FIRST], 0, FIRST)],
    ids=["1", "1,0 on cuda:0", "1,0 on cuda:1", "a UUID"],
)
def test_only_the_models_card_is_reported_whatever_cuda_numbers_it(on_card, visible, index, card):
    engine, reader, thread = on_card(visible, index)
    with engine:
        reader.answer(READINGS)
        assert (engine.report().gpus, engine.report().absent) == ({f"GPU-{card}": READINGS[f"GPU-{card}"]}, {})
    reader.answers.put(READINGS)
    thread.join(60)
    assert (thread.is_alive(), engine.report().gpus) == (False, None)


def test_a_driver_that_hangs_or_fails_costs_only_its_readings(on_card):
    engine, reader, _ = on_card([FIRST])
    mig = {f"MIG-{FIRST}": GpuReport(memory_total_bytes=5)}
    with engine:
        feed(engine, tiny(), tokens(9))
        assert (engine.report().gpus, engine.report().absent) == (None, {})
        for failure in ({}, RuntimeError("can't start new thread")):
            reader.answer(mig)
            assert engine.report().gpus == mig
            reader.answer(failure)
            assert (engine.report().gpus, engine.report().absent) == (None, {"gpu": "unreachable"})
    reader.answers.put({})


def test_reading_ends_with_an_engine_that_nobody_closed(on_card):
    engine, reader, thread = on_card([FIRST])
    del engine
    gc.collect()
    reader.answers.put(READINGS)
    thread.join(60)
    assert not thread.is_alive()


def test_nothing_is_read_without_a_card(on_card):
    with engine_for(tiny(), 4) as on_the_cpu, on_card([])[0] as with_no_uuid:
        assert [engine.report().gpus for engine in (on_the_cpu, with_no_uuid)] == [None, None]
        assert gpu._uuids(torch.device("cpu")) == gpu._uuids(torch.device("cuda", 0)) == ()


@pytest.mark.gpu
def test_nvml_knows_the_card_by_the_uuid_that_torch_gives():
    (reading,) = gpu.GpuReader().read(30, gpu._uuids(build().cuda().device)).values()
    assert reading["memory_used_bytes"] > 0

"""The real NVML bindings, in a real sidecar, against a stand-in library."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pynvml
import pytest

from kvgauge.common.nvml import GpuReader
from tests.support.processes import wait_for
from tests.support.sidecar import SidecarProcess
from tests.support.tools import tool

GIB = 2**30
NOT_SUPPORTED, DRIVER_NOT_LOADED, GPU_IS_LOST, HANG = 3, 9, 15, -1
PLAIN = {
    "memory_used_bytes": GIB / 2,
    "memory_total_bytes": 80 * GIB,
    "utilization_ratio": 0.37,
    "pcie_received_bytes_total": 5 * GIB,
    "pcie_sent_bytes_total": 6 * GIB,
}
SLICE = {"memory_used_bytes": 2.5 * GIB, "memory_total_bytes": 10 * GIB}
ALL = {"GPU-plain": PLAIN, "MIG-slice": SLICE}


def stand_in(folder, *options):
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run([tool("gcc"), "-shared", "-fPIC", *options, source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "NVML_FAULTS": str(folder)}


def cards(sidecar):
    found = {}
    for sample in sidecar.scrape().samples:
        if sample.name.startswith("kvcache_gpu_"):
            assert list(sample.labels) == ["uuid"]
            found.setdefault(sample.labels["uuid"], {})[sample.name.removeprefix("kvcache_gpu_")] = sample.value
    return found


def reads(sidecar, expected):
    """On a busy machine a sound reading can be late, and is then left out of that scrape."""
    return wait_for(lambda: cards(sidecar) == expected, what=expected)


def without(*names):
    return ALL | {"GPU-plain": {name: value for name, value in PLAIN.items() if not name.startswith(names)}}


@pytest.mark.parametrize(
    ("call", "code", "left"),
    [
        ("memory-1", NOT_SUPPORTED, without("memory")),
        ("utilization-1", GPU_IS_LOST, without("utilization")),
        ("fields-1", HANG, without("pcie")),
        ("handle-1", GPU_IS_LOST, {"MIG-slice": SLICE}),
        ("handle-1", HANG, {"MIG-slice": SLICE}),
        ("count-0", HANG, {}),
    ],
)
def test_a_reading_fails_alone_and_is_tried_again(tmp_path, call, code, left):
    with SidecarProcess(env=stand_in(tmp_path)) as sidecar:
        assert reads(sidecar, ALL)
        (tmp_path / call).write_text(str(code))
        assert all(reads(sidecar, left) for _ in range(20))
        threads = len(list(Path(f"/proc/{sidecar.process.pid}/task").iterdir()))
        assert threads < 15, "a hung call is made again at every scrape"
        (tmp_path / call).unlink()
        assert reads(sidecar, ALL)


def test_a_hung_call_does_not_keep_the_sidecar_from_stopping(tmp_path):
    (tmp_path / "init-0").write_text(str(HANG))
    with SidecarProcess(env=stand_in(tmp_path)) as sidecar:
        assert cards(sidecar) == {}
        assert sidecar.stop() == 0


def test_without_a_driver_there_is_a_reason_and_pushed_readings_stand_in(tmp_path):
    (tmp_path / "init-0").write_text(str(DRIVER_NOT_LOADED))
    with SidecarProcess(env=stand_in(tmp_path)) as sidecar:
        sidecar.push({"source": "blind"})
        for source, used in (("first", 1), ("second", 2)):
            sidecar.push({"source": source, "gpus": {"GPU-plain": {"memory_used_bytes": used}}})
        assert sidecar.scrape().by("source", "kvcache_signal_absent", signal="gpu", reason="unreachable") == {
            "blind": 1
        }
        assert cards(sidecar) == {"GPU-plain": {"memory_used_bytes": 2}}
        (tmp_path / "init-0").unlink()
        assert reads(sidecar, ALL)


def test_the_collector_can_be_switched_off(tmp_path):
    with SidecarProcess("--no-collector.nvml", env=stand_in(tmp_path)) as sidecar:
        sidecar.push({"source": "engine"})
        assert (cards(sidecar), sidecar.scrape().reason("gpu")) == ({}, "disabled")


def test_an_old_driver_counts_its_reservation_as_used(tmp_path):
    with SidecarProcess(env=stand_in(tmp_path, "-DOLD_DRIVER")) as sidecar:
        used = {"GPU-plain": GIB, "MIG-slice": 3 * GIB}
        assert reads(sidecar, {uuid: ALL[uuid] | {"memory_used_bytes": size} for uuid, size in used.items()})


@pytest.mark.parametrize("visible", ["1", "1,0", "MIG-slice", ""])
def test_cards_are_chosen_by_uuid_whatever_cuda_shows(tmp_path, visible):
    script = "from kvgauge.common.nvml import GpuReader; print(*GpuReader().read(30, ['GPU-plain']))"
    environment = {**os.environ, **stand_in(tmp_path), "CUDA_VISIBLE_DEVICES": visible}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "GPU-plain\n"


def test_a_first_reading_without_a_free_descriptor_is_only_absent(tmp_path):
    script = """
import resource
from kvgauge.common.nvml import GpuReader
reader, limits = GpuReader(), resource.getrlimit(resource.RLIMIT_NOFILE)
for soft in (0, limits[0]):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    print(list(reader.read(30, ["GPU-plain"])))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | stand_in(tmp_path), text=True)
    assert output == "[]\n['GPU-plain']\n"


@pytest.mark.parametrize(
    ("bits", "received", "exported", "logged"),
    [
        # Each reading is higher than the last, although the counter wraps three times between them.
        (32, [1, 14, 27], [None, None, None], ["INFO until it passes 4 GiB"]),
        (32, [3, 13, 26, 36], [None] * 4, ["INFO until it passes 4 GiB", f"INFO fell from {3 * GIB} to {GIB}"]),
        (64, [1, 3, 4, 14, 14, 900], [None, None, 4, 14, 14, 900], ["INFO until it passes 4 GiB"]),
        (36, [50, 60, 70, 80], [50, 60, None, None], [f"WARN fell from {60 * GIB} to {6 * GIB}"]),
    ],
    ids=["wraps unseen", "wraps and falls", "never wraps", "wraps further up"],
)
def test_a_pcie_counter_in_a_64_bit_field_is_exported_only_if_it_is_whole(tmp_path, bits, received, exported, logged):
    def receive(gib):
        (tmp_path / "next").write_text(f"{gib * GIB} {bits}")
        (tmp_path / "next").replace(tmp_path / "pcie")

    receive(received[0])
    with SidecarProcess(env=stand_in(tmp_path)) as sidecar:
        for gib, shown in zip(received, exported, strict=True):
            receive(gib)
            expected = without("pcie_received")
            if shown is not None:
                expected["GPU-plain"]["pcie_received_bytes_total"] = shown * GIB
            assert all(reads(sidecar, expected) for _ in range(2))
        lines = [line for line in sidecar.log().splitlines() if "pcie_received_bytes of GPU-plain" in line]
    for line, (level, words) in zip(lines, (each.split(" ", 1) for each in logged), strict=True):
        assert f"level={level}" in line
        assert words in line


@pytest.mark.gpu
def test_a_real_card():
    if not (found := GpuReader().read(10)):
        pytest.skip("NVML finds no GPU")
    cards = [card for card in found.values() if "memory_total_bytes" in card]
    sizes = [(card["memory_used_bytes"], card["memory_total_bytes"]) for card in cards]
    assert sizes
    assert all(0 <= used <= total for used, total in sizes)


def test_a_library_that_is_missing_is_not_looked_for_at_every_scrape_but_one_that_fails_is(monkeypatch):
    for code, lacks in ((pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False), (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True)):
        monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(code)))
        reader = GpuReader()
        assert (reader.read(30), reader.lacks_library) == ({}, lacks)
    monkeypatch.setattr(time, "monotonic", Mock(return_value=time.monotonic() + 61))
    assert not reader.lacks_library

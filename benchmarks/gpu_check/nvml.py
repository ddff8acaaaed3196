"""NVML's readings, as kvgauge exports them, against what PyTorch knows and does."""

import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kvgauge.common.nvml import GpuReader
from kvgauge.common.units import format_size

from .copies import bare_copy
from .report import CheckLine, judged
from .size import GIB, CheckSize

COPIES = 40  # 10 GiB, which wraps a 32-bit counter twice.
BUSY_SECONDS = 2.5  # NVML's sample period is at most a second.
WAIT = 10

Read = Callable[[], dict[str, Any]]


def check(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    if not size.on_gpu:
        yield CheckLine("not measured", "Memory, utilisation and PCIe bytes: they need a GPU.")
        return
    card, reader = torch.cuda.get_device_properties(size.device), GpuReader()
    if not (found := reader.read(WAIT, (f"GPU-{card.uuid}", f"MIG-{card.uuid}"))):
        yield CheckLine("FAILED", f"NVML has no readings for the card that PyTorch calls {card.uuid}.")
        return
    [uuid] = found

    def read() -> dict[str, Any]:
        return reader.read(WAIT, [uuid]).get(uuid, {})

    yield from _memory(size, read)
    yield _utilization(size, read)
    yield pcie(size, reader, uuid, bare_copy(size))


def _memory(size: CheckSize, read: Read) -> Iterator[CheckLine]:
    gc.collect()
    torch.cuda.empty_cache()
    before, (free_before, total) = read(), torch.cuda.mem_get_info(size.device)
    held = torch.empty(4 * size.copy_bytes, dtype=torch.uint8, device=size.device)
    after, taken = read(), free_before - torch.cuda.mem_get_info(size.device)[0]
    del held
    if not all("memory_used_bytes" in reading for reading in (before, after)):
        yield CheckLine("not measured", "Memory: NVML does not give it for this card.")
        return
    # CUDA's total leaves out what the driver and error correction reserve.
    installed = after["memory_total_bytes"]
    text = f"Memory in all: {format_size(installed)} by NVML, {format_size(total)} by PyTorch"
    yield judged(0.85 * installed <= total <= 1.01 * installed, text)
    rise = after["memory_used_bytes"] - before["memory_used_bytes"]
    text = f"Memory that a new tensor took: {rise / 2**20:,.0f} MiB by NVML, {taken / 2**20:,.0f} MiB by PyTorch"
    yield judged(abs(rise - taken) < 0.1 * taken, text)


def _utilization(size: CheckSize, read: Read) -> CheckLine:
    matrix = torch.randn(size.width, size.width, device=size.device)
    ends = time.monotonic() + BUSY_SECONDS
    while time.monotonic() < ends:
        (matrix @ matrix).sum().item()
    if (ratio := read().get("utilization_ratio")) is None:
        return CheckLine("not measured", "Utilisation: NVML does not give it for this card.")
    return judged(ratio >= 0.5, f"Utilisation while PyTorch multiplies matrices: {ratio:.0%}")


def pcie(size: CheckSize, reader: GpuReader, uuid: str, copy: Callable[[], object]) -> CheckLine:
    """A counter that kvgauge exports must have counted all the copies. One that it leaves out need not."""
    name = "pcie_received_bytes"
    reader.read(WAIT, [uuid])
    if (counter := reader.pcie_counters.get((uuid, name))) is None or (before := counter.raw) is None:
        return CheckLine("not measured", "PCIe bytes: NVML does not give them for this card.")
    for _ in range(COPIES):
        copy()
    torch.get_device_module(size.device).synchronize(size.device)
    time.sleep(1)  # In case the driver updates the counter only now and then.
    exported = name in reader.read(WAIT, [uuid]).get(uuid, {})
    assert counter.raw is not None
    copied, counted = COPIES * size.copy_bytes, counter.raw - before
    text = f"PCIe bytes: {copied / GIB:.1f} GiB were copied, and NVML's counter moved by {counted / GIB:.1f} GiB."
    if not exported:
        return CheckLine("ok", f"{text} kvgauge leaves it out.")
    # The link's own headers add about a tenth.
    return judged(0.99 * copied <= counted <= 1.5 * copied, f"{text} kvgauge exports it.")

"""The first step: finding out what the machine has, and saying what the other steps will run on."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from benchmarks.caches import seconds_of
from kvgauge.common.nvml import GpuReader
from kvgauge.common.units import format_size

from .report import CheckLine
from .size import GIB, TINY, CheckSize, MachineRoom, largest_size, shortages


def choose_size(folder: Path) -> Iterator[CheckLine | CheckSize]:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    if torch.cuda.is_available():
        full = CheckSize()
        room = _room(torch.device(full.device), folder)
        free = f"{format_size(room.card)} free on the card and {format_size(room.ram)} in RAM"
        yield CheckLine("", f"{torch.cuda.get_device_name(full.device)}, {free}; {versions}")
        if (size := largest_size(room)) != full:
            lacking = " and ".join(shortages(full, room))
            yield CheckLine("", f"There is too little {lacking} for {full.layers} layers and {full.tokens:,} tokens.")
    else:
        size = TINY
        yield CheckLine("", f"No GPU, so the model is tiny and the speeds say nothing about one; {versions}")
        if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and GpuReader().read(10):
            yield CheckLine(
                "FAILED", "NVML sees a GPU, but PyTorch does not: install a CUDA build that fits the driver."
            )
    model = f"{size.layers} layers of width {size.width:,}, {format_size(2 * size.weights)} of random bfloat16 weights"
    yield CheckLine("", f"{model}; {size.tokens:,} tokens, {format_size(size.tokens * size.token_bytes)} of KV")
    yield size


def _room(device: torch.device, folder: Path) -> MachineRoom:
    flops = _flops(device)
    torch.cuda.empty_cache()
    return MachineRoom(
        card=torch.cuda.mem_get_info(device)[0],
        ram=_free_ram(),
        disk=shutil.disk_usage(folder).free,
        flops=flops,
        fused_attention=torch.cuda.get_device_capability(device) >= (8, 0),  # For bfloat16, from Ampere on.
    )


def _flops(device: torch.device) -> float:
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device=device)
    return 2 * len(matrix) ** 3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(10))


def _free_ram() -> int:
    [available] = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    free = [1024 * int(available)]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(FileNotFoundError, ValueError):  # No container, or one without a limit.
            free.append(int(Path("/sys/fs/cgroup", limit).read_text()) - 2 * GIB)  # Less what PyTorch itself takes.
    return max(min(free), 0)

"""Turning a budget that is a share of what is free into bytes."""

import dataclasses
import logging
import re
from contextlib import suppress
from pathlib import Path

import torch

from ...common.units import format_size
from ..config import CacheConfig, budget_shares
from ..errors import ConfigError
from .disk_folder import usable_bytes

logger = logging.getLogger(__name__)

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of cgroups: its line in /proc/self/cgroup, its folder, its limit, its use, and the reclaimable part.
_CGROUP_FILES = (
    (r"^0::/(.*)", "", "memory.max", "memory.current", "inactive_file"),
    (r":memory:/(.*)", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def with_sizes(config: CacheConfig, device: torch.device) -> CacheConfig:
    """The same options, with each share replaced by its size at this moment."""
    shares, sizes = budget_shares(config), {}
    if device.type == "cpu" and shares.get("device_budget", 0) + shares.get("host_budget", 0) > 1:
        raise ConfigError("on a CPU, device_budget and host_budget share the same memory: keep their sum within 100%")
    for option, share in shares.items():
        if option == "disk_budget" and config.disk_path:
            free: int | None = usable_bytes(config.disk_path)
        else:
            free = _free_memory(device if option == "device_budget" else torch.device("cpu"))
        if free is None:
            raise ConfigError(f"{option} is a share, but free memory cannot be read here: give a size, such as 2GiB")
        sizes[option] = max(1, int(share * free))
        logger.info("%s is %s of the %s that is free", option, format_size(sizes[option]), format_size(free))
    return dataclasses.replace(config, **sizes)  # type: ignore[arg-type]


def _free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_by_torch
    if device.type != "cpu" or not (_PROC / "meminfo").exists():
        return None
    return min([1024 * _figure(_PROC / "meminfo", "MemAvailable:"), *_room_in_cgroups()])


def _room_in_cgroups() -> list[int]:
    """The room under each memory limit that applies. A container's is often far less than the machine has free."""
    rooms = []
    for line, mount, limit, used, reclaimable in _CGROUP_FILES:
        for own in map(Path, re.findall(line, (_PROC / "self/cgroup").read_text(), re.MULTILINE)):
            for folder in (_CGROUPS / mount / each for each in (own, *own.parents)):
                with suppress(FileNotFoundError, ValueError):  # A cgroup without a limit has no such file, or "max".
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    rooms.append(room + _figure(folder / "memory.stat", reclaimable))
    return rooms


def _figure(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])

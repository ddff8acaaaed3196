"""GPU readings through NVML, for the sidecar and for the engine, whose GPU the sidecar may not see."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

_LOOK_AGAIN_AFTER = 60.0

logger = logging.getLogger(__name__)

_Key = TypeVar("_Key", bound=Hashable)
_Result = TypeVar("_Result")

# NVML's "value not available", in a 64-bit field.
_BLANK = 2**64 - 1
_PCIE_FIELDS = {
    "pcie_received_bytes": "NVML_FI_DEV_PCIE_COUNT_RX_BYTES",
    "pcie_sent_bytes": "NVML_FI_DEV_PCIE_COUNT_TX_BYTES",
}


class PcieCounter:
    """One of a card's PCIe byte counters, which is believed only when its values show that it does not wrap.

    NVML may hand over a 32-bit counter in a 64-bit field. A busy link wraps such a counter several times a second, so
    even readings that rise can hide wraps. Only a value that 32 bits cannot hold rules that out. ``raw`` is the latest
    reading, believed or not.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._fell = False
        self.raw: int | None = None

    def accept(self, value: int) -> bool:
        """Take the next reading, and return whether it may be exported."""
        wide = value >= 2**32
        if self.raw is None:
            if not wide:
                logger.info("%s is left out until it passes 4 GiB, since the driver may wrap it there", self._name)
        elif value < self.raw and not self._fell:
            self._fell = True
            # For a 32-bit counter this is no news, and no series disappears.
            level = logging.WARNING if self.raw >= 2**32 else logging.INFO
            logger.log(level, "%s is left out from now on, since it fell from %d to %d", self._name, self.raw, value)
        self.raw = value
        return wide and not self._fell


class GpuReader:
    """Reads every card and MIG device, by UUID.

    A driver in trouble hangs its callers, and such a call cannot be interrupted. So each call runs on a thread of its
    own, is waited for only so long, and is not made again until it has returned. A reading that fails or is late is
    left out alone, and is tried again next time. ``pcie_counters`` has the counters seen so far, by UUID and field.
    """

    def __init__(self) -> None:
        self._nvml: Any = None
        self._initialized = False
        self._no_library_until = 0.0
        self._running: dict[Hashable, threading.Thread] = {}
        self.pcie_counters: dict[tuple[str, str], PcieCounter] = {}

    @property
    def lacks_library(self) -> bool:
        """Whether NVML's library was not found a short while ago. Looking for it takes as long as a small scrape."""
        return time.monotonic() < self._no_library_until

    def read(self, wait: float, uuids: Collection[str] | None = None) -> dict[str, dict[str, Any]]:
        """What could be read of all devices, or of ``uuids``, within ``wait`` seconds. Empty without a driver.

        Each device's figures are named as the fields of a ``GpuReport`` are.
        """
        try:
            import pynvml
        except (OSError, ImportError):  # The process has no descriptor to spare just now.
            return {}

        self._nvml = pynvml
        step = wait / 3
        count = self._gather({"count": self._count}, step).get("count")
        if not count:
            return {}
        cards = self._gather({index: partial(self._devices, index) for index in range(count)}, step)
        calls = {
            (uuid, reading.__name__): partial(reading, self._nvml, handle)
            for devices in cards.values()
            for uuid, handle in devices.items()
            if uuids is None or uuid in uuids
            for reading in (_memory, _utilization, _pcie)
        }
        values: dict[str, dict[str, Any]] = {}
        for (uuid, _), fields in sorted(self._gather(calls, step).items()):
            for name, value in fields.items():
                if name not in _PCIE_FIELDS or self._pcie_counter(uuid, name).accept(int(value)):
                    values.setdefault(uuid, {})[name] = value
        return values

    def _pcie_counter(self, uuid: str, name: str) -> PcieCounter:
        return self.pcie_counters.setdefault((uuid, name), PcieCounter(f"{name} of {uuid}"))

    def _gather(self, calls: Mapping[_Key, Callable[[], _Result]], wait: float) -> dict[_Key, _Result]:
        results: dict[_Key, _Result] = {}

        def run(key: _Key) -> None:
            try:
                results[key] = calls[key]()
            except Exception:  # No library, no permission, not supported, a lost card: all mean "no value".
                return

        self._running = {key: thread for key, thread in self._running.items() if thread.is_alive()}
        started = {
            key: threading.Thread(target=run, args=(key,), name="kvgauge-nvml", daemon=True)
            for key in calls
            if key not in self._running
        }
        for key, thread in started.items():
            thread.start()
            self._running[key] = thread
        deadline = time.monotonic() + wait
        for thread in started.values():
            thread.join(max(deadline - time.monotonic(), 0))
        return results.copy()

    def _count(self) -> int:
        if not self._initialized:
            try:
                self._nvml.nvmlInit()
            except self._nvml.NVMLError_LibraryNotFound:
                self._no_library_until = time.monotonic() + _LOOK_AGAIN_AFTER
                raise
            self._initialized = True
        return int(self._nvml.nvmlDeviceGetCount())

    def _devices(self, index: int) -> dict[str, Any]:
        nvml = self._nvml
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        devices = {nvml.nvmlDeviceGetUUID(card): card}
        try:
            partitioned = nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(card) if partitioned else 0
        except nvml.NVMLError:
            return devices
        for slot in range(slots):
            try:
                part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
                devices[nvml.nvmlDeviceGetUUID(part)] = part
            except nvml.NVMLError:  # An empty slot, or another container's.
                continue
        return devices


def _memory(nvml: Any, handle: Any) -> dict[str, float]:
    try:
        # Version 2 leaves the driver's reservation out of "used", as nvidia-smi does.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except nvml.NVMLError_FunctionNotFound:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    if memory.total in (0, _BLANK):
        return {}
    return {"memory_total_bytes": memory.total} | ({} if memory.used == _BLANK else {"memory_used_bytes": memory.used})


def _utilization(nvml: Any, handle: Any) -> dict[str, float]:
    percent = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
    return {"utilization_ratio": percent / 100} if percent <= 100 else {}


def _pcie(nvml: Any, handle: Any) -> dict[str, float]:
    # nvmlDeviceGetPcieThroughput samples for 20 ms a call; these counters cost nothing.
    answers = nvml.nvmlDeviceGetFieldValues(handle, [getattr(nvml, field) for field in _PCIE_FIELDS.values()])
    members = {
        nvml.NVML_VALUE_TYPE_UNSIGNED_INT: "uiVal",
        nvml.NVML_VALUE_TYPE_UNSIGNED_LONG: "ulVal",
        nvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG: "ullVal",
    }
    counts = {
        name: getattr(answer.value, members[answer.valueType])
        for name, answer in zip(_PCIE_FIELDS, answers, strict=True)
        if answer.nvmlReturn == nvml.NVML_SUCCESS and answer.valueType in members
    }
    return {name: count for name, count in counts.items() if count != _BLANK}

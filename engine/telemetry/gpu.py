"""NVML's readings of the card that the model is on, for a sidecar that cannot see it."""

import threading
import weakref
from contextlib import suppress

import torch

from ...common.nvml import GpuReader
from ...reports.types import GpuReport

INTERVAL = 1.0  # seconds between readings, and the longest wait for one


class GpuMonitor:
    """Polls NVML on a thread of its own, so that a report never waits for the driver.

    ``latest`` is ``None`` where nothing is being read, and empty while NVML gives nothing for this card.
    """

    def __init__(self, device: torch.device) -> None:
        self._readings: dict[str, GpuReport] | None = None
        self._stopped = threading.Event()
        if uuids := _uuids(device):
            arguments = (weakref.ref(self), self._stopped, uuids)
            threading.Thread(target=_keep_reading, args=arguments, name="kvgauge-gpu", daemon=True).start()

    @property
    def latest(self) -> dict[str, GpuReport] | None:
        return None if self._stopped.is_set() else self._readings

    def close(self) -> None:
        self._stopped.set()


def _uuids(device: torch.device) -> tuple[str, ...]:
    """The names that NVML may have for the device. The index is of no use, as CUDA_VISIBLE_DEVICES changes it."""
    if device.type == "cuda":
        with suppress(Exception):
            uuid = torch.cuda.get_device_properties(device).uuid
            return f"GPU-{uuid}", f"MIG-{uuid}"
    return ()


def _keep_reading(owner: "weakref.ref[GpuMonitor]", stopped: threading.Event, uuids: tuple[str, ...]) -> None:
    """The polling loop. ``owner`` is a weak reference, so the loop also ends if an engine is never closed."""
    reader = GpuReader()
    while not stopped.is_set():
        readings = {}
        with suppress(Exception):
            readings = {uuid: GpuReport(**figures) for uuid, figures in reader.read(INTERVAL, uuids).items()}
        if (watch := owner()) is None:
            return
        watch._readings = readings
        del watch
        stopped.wait(INTERVAL)

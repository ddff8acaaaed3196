"""Copies between the host and the device. This is where the engine's memory handling differs on CUDA."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Protocol

import torch

from ...common.units import format_size

logger = logging.getLogger(__name__)

Copies = Iterable[tuple[torch.Tensor, torch.Tensor]]


class Completion(Protocol):
    """The end of a copy. ``torch.cuda.Event`` is one."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Finished:
    """A copy that has already ended."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class DeviceCopier:
    """Makes plain copies, which have ended when ``copy`` returns."""

    asynchronous = False
    staging_bytes = 0  # How much to stage for one call of attention, where calls cost more than copies do.

    def selected(self) -> AbstractContextManager[object]:
        """Makes the model's device this thread's current one, for PyTorch's functions that take no device."""
        return nullcontext()

    def pin(self, slab: torch.Tensor) -> Callable[[], object] | None:
        """Lock the host slab into RAM if copies need that, and return the way to undo it."""
        return None

    def copy(self, pairs: Copies) -> Completion:
        """Start copying each (target, source). The caller must not touch either until the copy has ended."""
        for target, source in pairs:
            target.copy_(source)
        return _Finished()

    def copy_aside(self, pairs: Copies) -> None:
        """Copy blocks that nothing is writing, for a background thread. No step waits for this."""
        for target, source in pairs:
            target.copy_(source)

    def compute_after(self, copy: Completion) -> Callable[[], float]:
        """Hold later computation back until a copy has ended. After ``drain``, the result gives the seconds."""
        began, late = time.perf_counter(), not copy.query()
        copy.synchronize()
        seconds = time.perf_counter() - began if late else 0.0
        return lambda: seconds

    def drain(self) -> None:
        """Wait for the computation queued so far, so that any thread may read what it wrote."""


class CudaCopier(DeviceCopier):
    """Makes copies on a CUDA stream of their own, so that they overlap with the computation."""

    asynchronous = True
    staging_bytes = 64 << 20

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._aside = (torch.cuda.Stream(device) for _ in range(2))  # type: ignore[no-untyped-call]

    def selected(self) -> AbstractContextManager[object]:
        # Without this, leaving a stream's context or calling the runtime opens a CUDA context on the first card.
        return torch.cuda.device(self._device)

    def pin(self, slab: torch.Tensor) -> Callable[[], object] | None:
        # pin_memory=True would round the size up to a power of two, and so past the budget.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with self.selected():
            result = runtime.cudaHostRegister(slab.data_ptr(), slab.nbytes, 0)
        if int(result):
            # The next kernel launch would report this error as its own. PyTorch has no other way to clear it.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
            logger.warning(
                "cannot pin %s of RAM (%s), so copies to and from the host tier are slower, and the host waits for "
                "them. A lower host_budget may help",
                format_size(slab.nbytes),
                runtime.cudaGetErrorString(result),
            )
            return None

        def unpin() -> None:
            with self.selected():
                runtime.cudaHostUnregister(slab.data_ptr())

        return unpin

    def copy(self, pairs: Copies) -> Completion:
        # Kernels already queued may still write the source or read the target.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self.selected(), torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return _timed_event(self._stream)

    def copy_aside(self, pairs: Copies) -> None:
        with self.selected(), torch.cuda.stream(self._aside):
            super().copy_aside(pairs)

    def compute_after(self, copy: Any) -> Callable[[], float]:
        """Only the device waits. The wait is the time from its reaching this point to the end of the copy."""
        stream = torch.cuda.current_stream(self._device)
        reached = _timed_event(stream)
        stream.wait_event(copy)
        return lambda: max(0.0, float(reached.elapsed_time(copy)) / 1000)

    def drain(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


def _timed_event(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


def host_side(target: torch.Tensor) -> torch.Tensor:
    """Host memory in which to put bytes for ``target``, before ``send``. On a CPU, that is the target itself."""
    return target if target.is_cpu else torch.empty_like(target, device="cpu", pin_memory=target.is_cuda)


def send(buffer: torch.Tensor, target: torch.Tensor) -> None:
    """The host does not wait for this copy. PyTorch does not reuse a pinned buffer before it has ended."""
    if buffer is not target:
        target.copy_(buffer, non_blocking=target.is_cuda)


def copier_for(device: torch.device) -> DeviceCopier:
    return CudaCopier(device) if device.type == "cuda" else DeviceCopier()

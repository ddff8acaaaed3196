"""Copies between the host and the device. This is where the engine's memory handling differs on CUDA."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from ...common.units import format_size
from ..errors import BudgetError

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

    def pin(self, slab: torch.Tensor) -> Callable[[], object] | None:
        """Lock the host slab into RAM if copies need that, and return the way to undo it."""
        return None

    def copy(self, pairs: Copies) -> Completion:
        """Start copying each (target, source). The caller must not touch either until the copy has ended."""
        for target, source in pairs:
            target.copy_(source)
        return _Finished()

    def drain(self) -> None:
        """Wait for the computation queued so far, so that any thread may read what it wrote."""


class CudaCopier(DeviceCopier):
    """Makes copies on a CUDA stream of their own, so that they overlap with the computation."""

    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def pin(self, slab: torch.Tensor) -> Callable[[], object]:
        # pin_memory=True would round the size up to a power of two, and so past the budget.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        try:
            with torch.cuda.device(self._device):  # Otherwise CUDA would open a context on the first card.
                torch.cuda.check_error(runtime.cudaHostRegister(slab.data_ptr(), slab.nbytes, 0))
        except RuntimeError as error:
            raise BudgetError(f"cannot pin {format_size(slab.nbytes)} of RAM ({error}): lower host_budget") from None
        return lambda: runtime.cudaHostUnregister(slab.data_ptr())

    def copy(self, pairs: Copies) -> Completion:
        # Kernels already queued may still write the source or read the target.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        event: Completion = self._stream.record_event()
        return event

    def drain(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


def copier_for(device: torch.device) -> DeviceCopier:
    return CudaCopier(device) if device.type == "cuda" else DeviceCopier()

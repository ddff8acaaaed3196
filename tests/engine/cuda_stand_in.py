"""CUDA's attention kernels and runtime, on a CPU, so that the engine's CUDA code runs without a GPU.

The kernels refuse what PyTorch's CUDA sources refuse, and what would crash them. Their results have the shapes and
strides that PyTorch declares for CUDA.
"""

import contextlib
import itertools
import types

import torch

from kvgauge.engine.attention import kernels
from kvgauge.engine.blocks import store
from kvgauge.engine.tiers.device_copy import CudaCopier

HALF = (torch.float16, torch.bfloat16)
aten = torch.ops.aten


def _aligned(tensor):
    numbers = 16 // tensor.itemsize
    return tensor.stride(-1) == 1 and all(n % numbers == 0 for n in (tensor.storage_offset(), *tensor.stride()[:-1]))


def _attend(operator, query, key, value, bias, causal, scale, *options):
    assert query.dtype == key.dtype == value.dtype and all(map(_aligned, (query, key, value)))
    assert len(query) == len(key) == len(value) and key.shape[:3] == value.shape[:3] and key.shape[2] > 0
    assert not causal or query.shape[2] == key.shape[2], "the two kernels align other causal masks differently"
    on_meta = (torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (query, key, value))
    declared = operator(*on_meta, *options)[:2]
    output, log_sum = (torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cpu") for t in declared)
    if not FakeCuda.computes:
        return output.zero_(), log_sum.zero_()
    key, value = (each.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.mT * scale + (0 if bias is None else bias)
    if causal:
        scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    assert scores.amax(-1).isfinite().all(), "the kernels give a query that sees nothing a false log-sum-exp"
    log_sum.fill_(torch.inf)[..., : query.shape[2]] = scores.logsumexp(-1)
    return output.copy_(scores.softmax(-1) @ value), log_sum


def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale):
    assert _can_use_flash(types.SimpleNamespace(query=query, value=value)) and query.shape[3] % 8 == 0
    assert query.shape[1] % key.shape[1] == 0
    results = _attend(aten._scaled_dot_product_flash_attention, query, key, value, None, causal, scale)
    return *results, None, None, query.shape[2], key.shape[2], None, None, None


def _efficient(query, key, value, bias, wants_log_sum, dropout=0.0, causal=False, *, scale):
    assert query.shape[1] == key.shape[1] and key.shape[2] * key.stride(2) < 2**31
    assert bias is None or (bias.shape == (*query.shape[:3], key.shape[2]) and bias.dtype == query.dtype)
    assert bias is None or _aligned(bias)
    operator = aten._scaled_dot_product_efficient_attention
    return *_attend(operator, query, key, value, bias, causal, scale, None, wants_log_sum), None, None


def _can_use_flash(given):
    return given.query.dtype in HALF and given.query.shape[3] == given.value.shape[3] <= 256


_LIBRARY = torch.library.Library("aten", "IMPL")  # These two operators have no CPU kernel of their own.
_LIBRARY.impl("_scaled_dot_product_flash_attention", _flash, "CPU")
_LIBRARY.impl("_scaled_dot_product_efficient_attention", _efficient, "CPU")


class FakeCuda:
    """Sends engines down CUDA's path, with the model on the second card. Work on a stream is done at once,
    but the waits that would order it on a GPU are checked.

    ``cards`` are those on which a context would have been opened, and ``host_waits`` counts synchronizations.
    """

    computes = True  # Without this, attention gives zeros, which makes a long context quick to fill.

    def __init__(self, patch, pin_error=0):
        self.card, self.cards, self.host_waits, self.pinned, self._pin_error = 0, set(), 0, set(), pin_error
        self.milliseconds, self._compute = itertools.count(), self._stream(None)
        self.runtime = types.SimpleNamespace(
            cudaHostRegister=self._register,
            cudaHostUnregister=lambda address: (self.cards.add(self.card), self.pinned.remove(address)),
            cudaGetErrorString=lambda error: "out of memory",
        )
        functions = {
            "Stream": self._stream,
            "current_stream": lambda device: self._compute,
            "Event": self._event,
            "device": self._selected,
            "stream": self._on_stream,
            "cudart": lambda: self.runtime,
        }
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.backends.cuda, "can_use_flash_attention", _can_use_flash)
        patch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda given: given.query.itemsize <= 4)
        patch.setitem(kernels.FUSED, "cpu", kernels.FUSED["cuda"])
        patch.setattr(store, "copier_for", CudaCopier)

    def _register(self, address, size, flags):
        self.cards.add(self.card)
        if not self._pin_error:
            self.pinned.add(address)
        return self._pin_error

    def _wait(self):
        self.host_waits += 1

    def _stream(self, device):
        stream = types.SimpleNamespace(follows_computation=False, events=[])
        stream.wait_stream = lambda other: setattr(stream, "follows_computation", other is self._compute)
        stream.wait_event = lambda event: setattr(event, "awaited", stream is self._compute)
        stream.synchronize = lambda: (self._wait(), stream.events.clear())
        return stream

    def _event(self, enable_timing=False):
        event = types.SimpleNamespace(query=lambda: True, synchronize=self._wait, awaited=False)

        def record(stream):
            assert enable_timing
            assert stream is self._compute or stream.follows_computation, "a copy can overtake the kernels before it"
            stream.follows_computation, event.time = False, next(self.milliseconds)
            self._compute.events += [event] * (stream is self._compute)

        def elapsed_time(copy):
            assert copy.awaited, "attention can read a buffer before its copy has ended"
            assert not self._compute.events, "the step has ended before the device has"
            return copy.time - event.time

        event.record, event.elapsed_time = record, elapsed_time
        return event

    @contextlib.contextmanager
    def _selected(self, device):
        before, self.card = self.card, 1
        try:
            yield
        finally:
            self.card = before

    @contextlib.contextmanager
    def _on_stream(self, stream):
        yield
        self.cards.add(self.card)  # PyTorch sets the stream that was current before, on the card that was current.

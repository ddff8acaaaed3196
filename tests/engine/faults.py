"""Slow copies and bad disks."""

import errno
import os
import random
import resource
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from kvgauge.engine.blocks import store, transfers
from kvgauge.engine.tiers import disk
from kvgauge.engine.tiers.device_copy import DeviceCopier


class _LateCopy:
    """Fills its targets with NaN at once, and reads its sources only when it ends."""

    def __init__(self, copier, pairs):
        self._copier, self._pairs = copier, list(pairs)
        for target, _ in self._pairs:
            target.fill_(torch.nan)

    def query(self):
        if self._copier.random.random() < self._copier.chance:
            self.synchronize()
        return not self._pairs

    def synchronize(self):
        with self._copier.lock:
            for target, source in self._pairs:
                target.copy_(source)
            self._pairs = []


class SlowCopier(DeviceCopier):
    """As on CUDA, but a copy ends only when waited for, or by ``chance`` when asked about: so in any order."""

    asynchronous = True

    def __init__(self, chance):
        self.chance, self.random, self.lock = chance, random.Random(0), threading.Lock()
        self.pinned = 0

    def pin(self, slab):
        self.pinned = slab.nbytes
        return lambda: setattr(self, "pinned", 0)

    def copy(self, pairs):
        return _LateCopy(self, pairs)


def slow_copier(monkeypatch, chance=0.0):
    copier = SlowCopier(chance)
    monkeypatch.setattr(store, "copier_for", lambda device: copier)
    return copier


class FaultyDisk:
    """While ``gate`` is clear, writes hang. While ``full``, they fail once their bytes are in the file."""

    def __init__(self, monkeypatch):
        self.gate, self.begun, self.full = threading.Event(), threading.Event(), False
        self.gate.set()
        write, replace = disk.DiskTier.write, Path.replace

        def gated(*arguments):
            self.begun.set()
            assert self.gate.wait(60)
            write(*arguments)

        def failing(path, target):
            if self.full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(path, target)

        monkeypatch.setattr(disk.DiskTier, "write", gated)
        monkeypatch.setattr(Path, "replace", failing)

    def open_when_awaited(self, monkeypatch):
        """Let writes go on as soon as the engine waits for one."""
        wait = transfers.wait
        monkeypatch.setattr(transfers, "wait", lambda futures: (self.gate.set(), wait(futures)))


@contextmanager
def no_free_descriptors():
    """The process can open nothing more, as under a leak elsewhere in it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextmanager
def failing_reads(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", fail)
        yield


def block_files(folder):
    return sorted(path for path in Path(folder).glob("blocks-v1-*/*") if path.name != "lock")


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)

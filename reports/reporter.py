"""Pushing reports from a background thread, so that telemetry never blocks or fails inference."""

import contextlib
import itertools
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from types import TracebackType
from typing import Self

from msgspec.structs import replace

from ..common.log_throttle import RecurringWarnings
from .codec import encode
from .transport import RefusedError, Transport
from .types import Report

DEFAULT_URL = "http://127.0.0.1:19841"
_CLOSE_WAIT = 1.0
# This is well under the default TTL of 30 s, so a sidecar that restarts is soon up to date.
_MAX_BACKOFF = 5.0

log = logging.getLogger("kvgauge.reporter")


def default_source() -> str:
    """``KVGAUGE_SOURCE`` or ``engine``, with ``-rank-N`` after it on every torch.distributed rank but the first."""
    name = os.environ.get("KVGAUGE_SOURCE") or "engine"
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank = str(distributed.get_rank())
    else:
        rank = os.environ.get("RANK") or "0"
    return name if rank == "0" else f"{name}-rank-{rank}"


class Reporter:
    """A background thread that calls ``function`` every ``interval`` seconds and pushes the ``Report`` it returns.

    Nothing is queued: each attempt sends a fresh report, and one that fails is dropped, which loses nothing because
    counters are cumulative. Only a malformed argument raises, and only here in the constructor.

    ``url`` is ``http://HOST:PORT`` or ``unix:PATH``; it defaults to ``KVGAUGE_PUSH_URL``, then to the sidecar's default
    address. ``token_file`` holds the push listener's bearer token; it defaults to ``KVGAUGE_PUSH_TOKEN_FILE``.
    """

    def __init__(
        self,
        function: Callable[[], Report],
        url: str | None = None,
        source: str | None = None,
        interval: float = 1.0,
        *,
        token_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError("Reporter takes a function that returns a Report: pass engine.report, not engine.report()")
        if not 0 < interval <= threading.TIMEOUT_MAX:
            raise ValueError(f"interval must be a number of seconds above 0, not {interval}")
        self._function = function
        self._url = url or os.environ.get("KVGAUGE_PUSH_URL") or DEFAULT_URL
        self._source = source
        self._interval = interval
        self._run = uuid.uuid4().hex[:16]
        self._sequence = itertools.count()
        self._failures, self._warnings = RecurringWarnings(log), RecurringWarnings(log)
        self._final = False
        self._pid = os.getpid()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="kvgauge-reporter", daemon=True)
        try:
            self._transport = Transport(self._url, token_file or os.environ.get("KVGAUGE_PUSH_TOKEN_FILE"))
            self._thread.start()
        except ValueError as error:
            if url:
                raise
            log.warning("no reports will be sent: check KVGAUGE_PUSH_URL; %s", error)
        except RuntimeError as error:
            log.warning("no reports will be sent: %s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        # After a crash the last report is not final, so that the source shows as down when it expires.
        crashed = error.code not in (None, 0) if isinstance(error, SystemExit) else isinstance(error, Exception)
        self._stop(final=not crashed)

    def close(self) -> None:
        """Send a final report, waiting a second at most. In a forked child it does nothing: the parent reports."""
        self._stop(final=True)

    def _stop(self, final: bool) -> None:
        if os.getpid() != self._pid or self._closing.is_set():
            return
        self._final = final
        self._closing.set()
        with contextlib.suppress(RuntimeError):  # Never started, or closed by the report function itself.
            self._thread.join(_CLOSE_WAIT)

    def _loop(self) -> None:
        delay = self._interval
        while True:
            started = time.monotonic()
            sent = self._push(final=False)
            delay = self._interval if sent else max(self._interval, min(delay * 2, _MAX_BACKOFF))
            # Always pause, so that a slow report function cannot keep the interpreter from inference.
            if self._closing.wait(max(delay - (time.monotonic() - started), delay / 2)):
                break
        self._push(self._final)
        self._transport.close()

    def _push(self, final: bool) -> bool:
        try:
            body = self._build(final)
        except BaseException as error:  # Even SystemExit from the caller's function must not end reporting.
            self._failures.warn(type(error), "the report function failed, and will be tried again: %r", error)
            return False
        try:
            warnings = self._transport.post(body)
        except Exception as error:
            cause = error.status if isinstance(error, RefusedError) else "no answer"
            self._failures.warn(cause, "cannot push reports to %s, and will keep trying: %s", self._url, error)
            return False
        if self._failures.end():
            log.info("reports reach %s again", self._url)
        self._warnings.left_out(warnings)
        return True

    def _build(self, final: bool) -> bytes:
        report = self._function()
        if not isinstance(report, Report):
            raise TypeError(f"it returned {type(report).__name__}, not a Report")
        source = self._source or report.source or default_source()
        return encode(
            replace(report, source=source, run=self._run, sequence=next(self._sequence), final=final), "msgpack"
        )

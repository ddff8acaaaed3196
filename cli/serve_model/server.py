"""Running the web application until a signal, and then letting its requests finish."""

import asyncio
import logging
import math
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

import uvicorn
from fastapi import FastAPI

logger = logging.getLogger(__name__)

# How long a cancelled request has to end its forward pass and tell its client, before its connection is closed.
_LAST_WORD_SECONDS = 3


class ModelServer(uvicorn.Server):
    """uvicorn's server. ``cancel_requests`` is called if any are left ``timeout`` seconds after the signal."""

    def __init__(self, app: FastAPI, timeout: float, cancel_requests: Callable[[], None]) -> None:
        closing = math.ceil(timeout) + _LAST_WORD_SECONDS
        super().__init__(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=closing))
        self._timeout, self._cancel_requests = timeout, cancel_requests

    def run_until_signal(self, listener: socket.socket) -> None:
        with ExitStack() as restore:
            # uvicorn handles only SIGINT and SIGTERM. Under nohup, SIGHUP stays ignored.
            if (before := signal.getsignal(signal.SIGHUP)) is not signal.SIG_IGN:
                signal.signal(signal.SIGHUP, self.handle_exit)
                restore.callback(signal.signal, signal.SIGHUP, before)
            self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own handler would raise the signal again after stopping, and so end the command with a failure."""
        if self.should_exit and sig == signal.SIGINT:
            self._cancel_requests()
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("stopping; requests still open: %d", len(self.server_state.tasks))
        asyncio.get_running_loop().call_later(self._timeout, self._cancel_the_rest)
        await super().shutdown(sockets)

    def _cancel_the_rest(self) -> None:
        if left := len(self.server_state.tasks):
            logger.warning("cancelling the requests that did not finish within --shutdown-timeout: %d", left)
        self._cancel_requests()

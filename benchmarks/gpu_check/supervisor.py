"""Running the steps in a worker process, so that one that crashes or hangs does not take the others with it."""

import contextlib
import multiprocessing
import os
import pkgutil
import shutil
import signal
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from .report import CheckLine
from .size import CheckSize


class CheckStep(NamedTuple):
    """A part of the check, which may take its own ``seconds`` and what the steps before it have left over.

    ``function`` names a generator of lines, which takes the size and an empty folder. The first step takes only the
    folder, and also yields the size.
    """

    title: str
    function: str
    seconds: float
    new_process: bool = False


def run_steps(steps: Sequence[CheckStep], folder: Path) -> Generator[tuple[str, CheckLine], None, None]:
    """The lines of every step, each with its step's title."""
    deadline, size = time.monotonic(), None
    with contextlib.closing(_StepWorker()) as worker:
        for number, step in enumerate(steps):
            deadline += step.seconds
            if number and size is None:
                yield step.title, CheckLine("not measured", f"The step {steps[0].title} failed.")
                continue
            if step.new_process:
                worker.close()
            (own := folder / str(number)).mkdir()
            for result in worker.run(step.function, (size, own) if number else (own,), deadline):
                if isinstance(result, CheckSize):
                    size = result
                else:
                    yield step.title, result
            shutil.rmtree(own)


class _StepWorker:
    """The process that runs steps. It is replaced after any error, since one of CUDA's can spoil every later call."""

    def __init__(self) -> None:
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, function: str, arguments: tuple[object, ...], deadline: float) -> Iterator[CheckLine | CheckSize]:
        began = time.monotonic()
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send((function, arguments))
            while (left := deadline - time.monotonic()) > 0 and pipe.poll(left):
                if (result := pipe.recv()) is None:
                    return
                if isinstance(result, str):
                    problem = result
                    break
                yield result
            else:
                problem = f"It was stopped after {time.monotonic() - began:.0f} s, when its time was up."
        except (EOFError, ConnectionError):
            process.join(1)
            problem = f"Its process ended with the status {process.exitcode}."
        self.close()
        yield CheckLine("FAILED", problem)

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            assert process.pid is not None
            with contextlib.suppress(ProcessLookupError):  # It has ended, or has not yet made its group.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(5)
            pipe.close()


def _start() -> tuple[multiprocessing.process.BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    """The worker's loop. It sends a step's results and then ``None``, or an error as text."""
    os.setsid()  # So that stopping the worker also stops what it has started.
    while True:
        function, arguments = pipe.recv()
        try:
            for result in pkgutil.resolve_name(function)(*arguments):
                pipe.send(result)
        except Exception as error:
            traceback.print_exc()
            pipe.send(f"{type(error).__name__}: {error}".splitlines()[0])
        else:
            pipe.send(None)

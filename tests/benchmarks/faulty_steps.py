"""Steps for the GPU check's supervisor, which go wrong in each way that a real one could."""

import os
import signal
import subprocess
import sys

from benchmarks.gpu_check.report import CheckLine
from benchmarks.gpu_check.size import TINY


def gives_a_size(folder):
    yield TINY


def works(size, folder):
    yield CheckLine("ok", f"{size.layers} layers in process {os.getpid()}")


def raises(*arguments):
    yield CheckLine("", "measured first")
    raise MemoryError("out of memory\nand a long explanation")


def crashes(size, folder):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(size, folder):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    yield CheckLine("", str(child.pid))
    child.wait()

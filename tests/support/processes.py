"""Starting real programs, and waiting for them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

_claims = []


def wait_for(probe, timeout=30, what=None):
    """The first true value that ``probe`` returns. The longer it takes, the less often it is asked."""
    began = time.monotonic()
    while not (result := probe()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still waiting after {timeout}s for {what or probe}"
        time.sleep(min(max(waited / 8, 0.02), 0.3))
    return result


def free_port():
    """A port for a server that starts later, or more than once. No other test can get it while this process lives.

    It is below the range from which the kernel serves port 0 and outgoing connections. A UDP socket of the same number
    claims it against the other test processes, and leaves the TCP port free.
    """
    for port in range(20000, 32768):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise AssertionError("no port is free")


@contextlib.contextmanager
def closed_port():
    """A port that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


class Process:
    """A program whose output is kept, and that is stopped on leaving ``with``."""

    def __init__(self, command, **options):
        self._output = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self.process = subprocess.Popen(list(map(str, command)), stdout=self._output, stderr=self._output, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._output.close()

    def log(self):
        with open(self._output.name, encoding="utf-8", errors="replace") as file:  # noqa: PTH123
            return file.read()

    def wait_until(self, probe, timeout=30):
        def check():
            result = probe()
            assert result or self.process.poll() is None, f"it exited with {self.process.returncode}:\n{self.log()}"
            return result

        try:
            return wait_for(check, timeout, what=self.process.args)
        except BaseException:
            self.kill()
            raise

    def memory(self, figure="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{figure}:\s+(\d+)", status)[1])

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def descriptors(self):
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def threads(self):
        return len(list(Path(f"/proc/{self.process.pid}/task").iterdir()))

    @contextlib.contextmanager
    def frozen(self):
        """Inside the block it does not run, although its sockets stay open."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        """Its exit status after SIGTERM."""
        self.process.terminate()
        try:
            return self.process.wait(15)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self):
        self.process.kill()
        return self.process.wait()

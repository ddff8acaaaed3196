"""Checks the engine on this machine's GPU, or on a tiny model if it has none: make gpu-check."""

import os
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from .report import print_report
from .supervisor import CheckStep, run_steps

# The seconds add up to 20 less than eight minutes, which leaves time to stop a step and to delete its files.
STEPS = (
    CheckStep("Machine", f"{__package__}.machine:choose_size", 45),
    CheckStep("Logits", f"{__package__}.logits:check", 75),
    CheckStep("Decode", f"{__package__}.speed:decode", 60),
    CheckStep("Prefill", f"{__package__}.speed:prefill", 75),
    CheckStep("Restart", f"{__package__}.speed:restart", 45),
    CheckStep("Host to device", f"{__package__}.copies:check", 40),
    CheckStep("NVML", f"{__package__}.nvml:check", 30),
    # A card in exclusive mode takes one process at a time, so pytest must not meet a worker that has used it.
    CheckStep("GPU tests", f"{__package__}.gpu_tests:check", 90, new_process=True),
)

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="kvgauge-gpu-check-") as folder,
            closing(run_steps(STEPS, Path(folder))) as lines,
        ):
            sys.exit(0 if print_report(lines) else 1)
    except KeyboardInterrupt:
        sys.exit("The check was interrupted.")

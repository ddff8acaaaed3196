"""The signals. Each module here has a ``SIGNAL``, and is found by being in this folder."""

import importlib
import pkgutil

from ...reports.codec import Decoded, Format, decode_with_signals
from ..signal import Signal

_FOUND: list[Signal] = [
    importlib.import_module(f".{module.name}", __name__).SIGNAL
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
]
SIGNALS = {signal.name: signal for signal in sorted(_FOUND, key=lambda signal: (signal.position, signal.name))}
SIGNAL_PATHS = {name: [path for group in signal.paths for path in group] for name, signal in SIGNALS.items()}


def decode_report(body: bytes, format: Format = "json") -> Decoded:
    """``reports.decode``, for exactly the signals in this folder."""
    return decode_with_signals(body, format, SIGNAL_PATHS)

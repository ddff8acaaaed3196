"""The recording that ``kvgauge demo --fleet`` plays: three vLLM replicas' KV events and metrics pages.

tests/cli/fleet_recording.py says how it was cut from the whole capture.
"""

import lzma
from importlib.resources import files

import msgspec

FILE = "fleet.msgpack.xz"


class RecordedStep(msgspec.Struct, array_like=True):
    """One replica shows a new metrics page, which is text, or publishes a batch of KV events, which is its frames."""

    replica: int
    content: str | list[bytes]


def load_recording() -> list[RecordedStep]:
    """Every step, in the order in which they happened. The first ones are each replica's fresh page."""
    return msgspec.msgpack.decode(lzma.decompress((files(__package__) / FILE).read_bytes()), type=list[RecordedStep])

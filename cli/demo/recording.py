"""The recording that ``kvgauge demo --fleet`` plays: three vLLM replicas' KV events and metrics pages.

tests/cli/fleet_recording.py says how it was cut from the whole capture.
"""

import lzma
from importlib.resources import files

import click
import msgspec

FILE = "fleet.msgpack.xz"


class RecordedStep(msgspec.Struct, array_like=True):
    """One replica shows a new metrics page, which is text, or publishes a batch of KV events, which is its frames."""

    replica: int
    content: str | list[bytes]


def load_recording() -> list[RecordedStep]:
    """Every step, in the order in which they happened. The first ones are each replica's fresh page."""
    try:
        packed = lzma.decompress((files(__package__) / FILE).read_bytes(), lzma.FORMAT_XZ)
        return msgspec.msgpack.decode(packed, type=list[RecordedStep])
    except (OSError, lzma.LZMAError, msgspec.DecodeError) as error:
        raise click.ClickException(f"cannot read the demo's recording ({error}): install kvgauge again") from None

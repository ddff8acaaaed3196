"""The capacity signal: how large each tier is."""

from ...reports.tiers import TIERS
from ...reports.types import Report
from ..figures import values
from ..rows import row
from ..signal import Finding, Signal
from ..wording import tier_capacity

_ROWS = (
    row("kvcache_tier_capacity_bytes", "Size of the tier in bytes.", "tiers.*.capacity_bytes", "tier"),
    row("kvcache_tier_capacity_tokens", "Size of the tier in tokens.", "tiers.*.capacity_tokens", "tier"),
)


def _describe(report: Report) -> Finding:
    sizes = [f"{tier} {size}" for tier in TIERS if (size := tier_capacity(report, tier))]
    return Finding(values(report, "tiers.*.capacity_tokens").get("device"), ", ".join(sizes))


SIGNAL = Signal(
    name="capacity",
    title="Capacity",
    paths=[["tiers.*.capacity_bytes", "tiers.*.capacity_tokens"]],
    rows=_ROWS,
    describe=_describe,
    fixes={"not_reported": "Send capacity_bytes or capacity_tokens under tiers."},
    position=2,
)

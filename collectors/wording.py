"""Words and number formats that doctor, the status page and the demo share."""

from ..common.units import format_size
from ..reports.layers import RESIDENCY_TIERS
from ..reports.types import Reason, Report
from .figures import TIER_BYTES, value, values

REASONS: dict[Reason, str] = {
    "not_reported": "The source did not send it.",
    "unsupported": "This source has no such figure.",
    "disabled": "A flag turns it on.",
    "no_traffic": "The source reports it only once it has served a request.",
    "stale": "The source's last report is older than the TTL.",
    "unreachable": "It could not be read.",
    "invalid": "What arrived was out of range or malformed.",
    "unreliable": "The source's own figure is known to be wrong.",
    "incomplete": "Some KV events were missed.",
}


def percent(ratio: float) -> str:
    """A ratio as a percentage. One that is merely small never reads as ``0%``."""
    return "<0.1%" if 0 < ratio < 0.001 else f"{ratio * 100:.1f}".removesuffix(".0") + "%"


def tier_contents(report: Report, tier: str) -> str | None:
    """What a tier holds, in the best unit that the source gave."""
    size = value(report, TIER_BYTES[tier])
    blocks = value(report, f"residency.{tier}_blocks") if tier in RESIDENCY_TIERS else None
    has_no_such_tier = report.tiers and tier not in report.tiers
    if has_no_such_tier and not (size or blocks):
        return None
    if size is not None:
        return format_size(size)
    return None if blocks is None else f"{blocks:,.0f} blocks"


def tier_capacity(report: Report, tier: str) -> str | None:
    """A tier's size: in bytes if its contents are too, and otherwise in tokens if the source gave those."""
    size, tokens = (values(report, f"tiers.*.capacity_{unit}").get(tier) for unit in ("bytes", "tokens"))
    if tokens is not None and (size is None or value(report, TIER_BYTES[tier]) is None):
        return f"{tokens:,.0f} tokens"
    return None if size is None else format_size(size)

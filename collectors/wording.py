"""Words and number formats that doctor, the status page and the demo share."""

import re
from functools import lru_cache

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
    """A ratio as a percentage. Only 0 reads as ``0%``, and only 1 as ``100%``."""
    if 0 < ratio < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < ratio < 1 else f"{ratio * 100:.1f}".removesuffix(".0") + "%"


@lru_cache(maxsize=4096)
def natural_order(name: str | None) -> tuple[str | int, ...]:
    """A sort key under which rank 2 comes before rank 10."""
    return tuple(int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", name or "")))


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

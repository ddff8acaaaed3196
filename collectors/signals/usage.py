"""The usage signal: how much of the cache is in use, as the source itself defines that."""

from ...reports.types import Report
from ..figures import value, values
from ..rows import labelled_rows, row
from ..signal import Finding, Signal
from ..wording import percent

# fmt: off
_ROWS = (
    row("kvcache_usage_ratio", "Usage as the backend defines it: pinned space in some, resident space in others.",
        "schedule.cache_usage"),
    *labelled_rows("kvcache_sequences", "Sequences that are running, or waiting to run.", "state",
        active="schedule.active_seqs", waiting="schedule.waiting_seqs"),
    row("kvcache_preemptions_total", "Running sequences that were stopped to free cache space.",
        "schedule.preemptions"),
    row("kvcache_tier_pinned_ratio", "Share of the tier that running requests and transfers hold.",
        "tiers.*.pinned_ratio", "tier"),
)
# fmt: on


def _describe(report: Report) -> Finding:
    usage = value(report, "schedule.cache_usage")
    assert usage is not None
    pinned = values(report, "tiers.*.pinned_ratio").get("device")
    if pinned is None:
        unused = "With no pinned_ratio for the device tier, the saturation alert and autoscaling leave it out."
        return Finding(usage, f"{percent(usage)}, as the backend defines it. {unused}")
    return Finding(usage, f"{percent(usage)}; running requests hold {percent(pinned)} of the device tier")


SIGNAL = Signal(
    name="usage",
    title="Usage",
    paths=[["schedule.cache_usage"]],
    rows=_ROWS,
    describe=_describe,
    fixes={"not_reported": "Send schedule.cache_usage; it is never derived from block counts."},
    position=1,
)

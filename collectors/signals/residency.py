"""The residency signal: what each tier holds, reusable prefixes included."""

from collections.abc import Iterator

from ...reports.layers import RESIDENCY_TIERS
from ...reports.tiers import TIERS
from ...reports.types import Report
from ..figures import TIER_BYTES, buckets_of, find, split, values
from ..rows import histogram_row, labelled_rows, residency_rows, row
from ..signal import Finding, Signal
from ..wording import percent, tier_contents

# fmt: off
_ROWS = (
    row("kvcache_tier_resident_ratio", "Share of the tier that holds data, reusable prefixes included.",
        "tiers.*.resident_ratio", "tier"),
    row("kvcache_tier_stored_blocks_total", "Blocks that entered the tier's prefix cache.", "tiers.*.stored_blocks",
        "tier"),
    row("kvcache_tier_removed_blocks_total", "Blocks removed from the tier's prefix cache, other than by a clear.",
        "tiers.*.removed_blocks", "tier"),
    histogram_row("kvcache_tier_block_lifetime_seconds",
        "Time from a block's store to its removal. Blocks that are still cached are not in it.",
        "tiers.*.block_lifetimes", "tier"),
    row("kvcache_logical_tokens", "Tokens that the longest layer stands for, even those past a window.",
        "residency.logical_cached_tokens"),
    *residency_rows("kvcache_sealed_blocks", "Full, immutable blocks, by what they hold.", "kind", "{}_blocks",
        "key_value", "compressed_latent"),
    *residency_rows("kvcache_tier_blocks", "Blocks in the tier. One on its way down counts in both tiers.", "tier",
        "{}_blocks", *RESIDENCY_TIERS),
    *labelled_rows("kvcache_tier_bytes", "Bytes in the tier: tails count on the device, and padding on the host.",
        "tier", **TIER_BYTES),
    *residency_rows("kvcache_tier_peak_bytes", "Most bytes that the tier has admitted at once.", "tier",
        "peak_{}_bytes", *RESIDENCY_TIERS),
    *labelled_rows("kvcache_in_flight_blocks", "Blocks in a transfer that has not finished.", "operation",
        disk_write="residency.in_flight_write_blocks", host_demotion="residency.in_flight_host_demotion_blocks"),
    *labelled_rows("kvcache_in_flight_bytes", "Host bytes that unfinished transfers hold.", "operation",
        disk_write="residency.in_flight_write_bytes", host_demotion="residency.in_flight_host_demotion_bytes"),
    *labelled_rows("kvcache_in_flight_peak_bytes", "Most host bytes that unfinished transfers have held at once.",
        "operation", disk_write="residency.peak_in_flight_write_bytes",
        host_demotion="residency.peak_in_flight_host_demotion_bytes"),
    row("kvcache_mutable_tail_bytes", "Bytes of blocks that are not yet full.", "residency.mutable_tail_bytes"),
    *residency_rows("kvcache_protected_blocks", "Recent blocks held on the device, and leading ones never dropped.",
        "reason", "protected_{}_blocks", "recent", "prefix"),
    row("kvcache_overflow_layers", "Layers that share the overflow row, for want of a row each.",
        "residency.per_layer_overflow_layers"),
)
# fmt: on


def _describe(report: Report) -> Finding:
    shares = values(report, "tiers.*.resident_ratio")
    fills = {tier: percent(shares[tier]) if tier in shares else tier_contents(report, tier) for tier in TIERS}
    return Finding(shares.get("device"), ", ".join(f"{tier} {fill}" for tier, fill in fills.items() if fill))


def _contradictions(report: Report) -> Iterator[str]:
    for tier, histogram in find(report, split("tiers.*.block_lifetimes")):
        if not buckets_of(histogram):
            yield f"The {tier} tier's block_lifetimes are left out: they need count, sum and cumulative buckets."


SIGNAL = Signal(
    name="residency",
    title="Residency",
    paths=[
        [
            "tiers.*.resident_ratio",
            *TIER_BYTES.values(),
            *(f"residency.{tier}_blocks" for tier in RESIDENCY_TIERS),
        ]
    ],
    rows=_ROWS,
    describe=_describe,
    fixes={"not_reported": "Send resident_ratio under tiers, or the tiers' bytes under residency."},
    contradictions=_contradictions,
    position=3,
)

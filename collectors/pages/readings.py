"""Reading one engine's page with its adapter, and adding what the companions on that page know."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec.structs import asdict

from ..adapter import Adapter, Reading
from ..page import Disputes, Page
from .engines import EnginePage, split_models

_SUMMED = ("failures", "transfer_bytes")


def read_engine(engine: EnginePage, extras: Mapping[str, object]) -> list[Reading]:
    """A reading for each of the engine's caches. Their ranks do not have the engine's name yet."""
    readings = _read(engine.adapter, engine.page, extras)
    for companion in engine.companions:
        if engine.page.has(*companion.families):
            for added in _read(companion, engine.page, {}):
                _add(readings, added)
    for reading in readings:
        reading.backend = engine.adapter.backend
    return readings


def _read(adapter: Adapter, page: Page, extras: Mapping[str, object]) -> list[Reading]:
    readings = []
    for model, part in split_models(page.only(adapter.families), adapter.labels).items():
        part = replace(part, disputes=Disputes())
        found = adapter.read(part, **extras)
        # Series that disagree may be those of several engines, whose other figures then agree only by chance.
        if dividing := part.disputes.dividing_labels(adapter.labels):
            part = replace(part, disputes=Disputes(dividing=dividing))
            found = adapter.read(part, **extras)
        is_broken = part.has_broken_counter()
        for reading in found:
            reading.model = reading.model or model or None
            reading.warnings += sorted(_explain(*dispute) for dispute in part.disputes.found.items())
            if is_broken and not reading.hit_counts:
                invalidate_hits(reading, None)
            readings.append(reading)
    return readings


def invalidate_hits(reading: Reading, why: str | None) -> None:
    """Mark the hits as invalid, unless there is already a better reason for their absence."""
    reason, _ = reading.absent.get("prefix_hits", (None, None))
    if reason not in ("disabled", "unreliable"):
        reading.absent["prefix_hits"] = ("invalid", why)


def _explain(labels: tuple[str, ...], families: set[str]) -> str:
    others = f" and of {len(families) - 1} more" if len(families) > 1 else ""
    series = f"Series of {min(families)}{others} disagree, so their figures are absent."
    if not labels:
        return f"{series} No label tells them apart: if the page joins several engines, give each an instance label."
    named = f"label {labels[0][:64]}" if len(labels) == 1 else f"labels {', '.join(labels)[:256]}"
    fix = "If they are different engines, give each an instance label or an --upstream of its own."
    return f"{series} They differ in the {named}, and kvgauge cannot tell which is right. {fix}"


def _add(readings: list[Reading], added: Reading) -> None:
    """Put a companion's figures on the reading of the same cache. Those that have no rank go on the first."""
    of_model = [reading for reading in readings if reading.model == added.model] or readings
    of_rank = [reading for reading in of_model if not added.dp_rank or (reading.dp_rank or "0") == added.dp_rank]
    if not of_rank:
        added.hit_counts = []
        readings.append(added)
        return
    for reading in of_rank:
        reading.third_party_cache |= added.third_party_cache
    reading = of_rank[0]
    reading.model = reading.model or added.model
    reading.warnings += added.warnings
    for name, value in asdict(added.residency).items():
        if value is not None:
            own = getattr(reading.residency, name) if name in _SUMMED else None
            setattr(reading.residency, name, value if own is None else own + value)
    if added.remote.current_bytes is not None:
        reading.remote = added.remote
    for tier, report in added.tiers.items():
        if report.resident_ratio is not None:
            reading.tier(tier).resident_ratio = report.resident_ratio
    has_usage_gauge = "usage" in added.absent  # An adapter with such a gauge says why its figure may be absent.
    if has_usage_gauge and reading.schedule.cache_usage is None and not reading.withholds("usage"):
        reading.schedule.cache_usage = added.schedule.cache_usage
        reading.tier("device").pinned_ratio = added.tier("device").pinned_ratio
        reading.absent["usage"] = added.absent["usage"]

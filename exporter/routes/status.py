"""The status page. It loads nothing from outside, and every text from a source is escaped."""

import base64
import hashlib
import time
from collections.abc import Iterable
from html import escape
from pathlib import Path

from ...collectors.diagnosis import (
    TIERS,
    Diagnosis,
    Finding,
    diagnose,
    hit_ratios,
    percent,
    tier_capacity,
    tier_contents,
    values,
)
from ...collectors.snapshot import Snapshot, Source
from ...common.units import format_size
from ...reports import CacheLayerResidencyStats, Report
from ...reports.layers import NO_STATS
from ...reports.types import Signal
from .metrics import own_version

_STYLE = (Path(__file__).parent / "templates/status.css").read_text(encoding="utf-8")
_SCRIPT = (Path(__file__).parent / "templates/status.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)

_TITLES: dict[Signal, str] = {
    "usage": "Usage",
    "capacity": "Capacity",
    "residency": "Residency",
    "prefix_hits": "Prefix hits",
    "forecast": "Forecast",
    "gpu": "GPU",
}
_LAYER_TIERS = TIERS[:3]
_NO_SOURCES = (
    '<p class="empty">No source has reported yet. Point a <code>Reporter</code> at the push listener, '
    "or start kvgauge with <code>--upstream main=http://localhost:8000/metrics</code>.</p>"
)


def status_page(snapshot: Snapshot, telemetry_path: str) -> str:
    cards = "".join(_card(source, diagnose(snapshot, source)) for source in snapshot.sources)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>kvgauge</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<noscript><meta http-equiv="refresh" content="5"></noscript></head>
<body><header><h1>kvgauge</h1><span class="quiet">{escape(own_version())}</span>
<a href=".{escape(telemetry_path)}">metrics</a></header>
<p id="offline" role="alert" hidden>kvgauge is not answering, so there is nothing current to show. Still trying.</p>
<main>{cards or _NO_SOURCES}</main><script>{_SCRIPT}</script></body></html>
"""


def _card(source: Source, found: Diagnosis) -> str:
    state = "down" if source.down else "finished" if source.report.final else "up"
    facts = [
        found.model,
        found.dp_rank and f"rank {found.dp_rank}",
        " ".join(filter(None, (found.backend, found.version))),
        found.prefix_cache_backend and f"{found.prefix_cache_backend} prefix cache",
        "never reported" if source.reported_at is None else f"reported {_age(source.reported_at)} ago",
    ]
    head = (
        f'<div class="title"><h2>{escape(found.source or "")}</h2><span class="state {state}">{state}</span>'
        f'<span class="quiet">{escape(" · ".join(filter(None, facts)))}</span></div>'
    )
    notes = "".join(f'<p class="warning">{escape(warning)}</p>' for warning in found.warnings)
    if source.down:
        return f"<section>{head}<p>{_finding(found.signals['usage'])}</p>{notes}</section>"
    signals = "".join(
        f'<dt>{_TITLES[signal]}</dt><dd data-signal="{signal}">{_finding(finding)}</dd>'
        for signal, finding in found.signals.items()
    )
    report = source.report
    pictures = f"<div>{_tiers(report)}{_hits(report)}{_layers(report)}</div>"
    return f'<section>{head}<div class="body">{pictures}<dl>{signals}</dl></div>{notes}{_misleading(found)}</section>'


def _age(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _finding(finding: Finding) -> str:
    if finding.reason is None:
        return escape(finding.text)
    why = " ".join(filter(None, (finding.text, finding.fix)))
    return f'<b class="absent">not reported</b> <code>{finding.reason}</code> <span class="quiet">{escape(why)}</span>'


def _bar(parts: Iterable[tuple[str, float]]) -> str:
    spans = "".join(f'<i class="{name}" style="width:{min(share, 1) * 100:.2f}%"></i>' for name, share in parts)
    return f'<div class="bar{"" if spans else " unknown"}">{spans}</div>'


def _tiers(report: Report) -> str:
    pinned, resident = (values(report, f"tiers.*.{share}_ratio") for share in ("pinned", "resident"))
    rows = []
    for tier in TIERS:
        contents, capacity = tier_contents(report, tier), tier_capacity(report, tier)
        if not (contents or capacity or tier in pinned or tier in resident):
            continue
        shares = [
            (name, ratios[tier]) for name, ratios in (("resident", resident), ("pinned", pinned)) if tier in ratios
        ]
        words = [f"{percent(share)} {name}" for name, share in shares] or ["fill not reported"]
        if contents or capacity:
            words.append(" of ".join(filter(None, (contents, capacity))) if contents else f"size {capacity}")
        text = escape(" · ".join(words))
        rows.append(
            f'<div class="row {tier}" data-tier="{tier}"><span>{tier}</span>{_bar(shares)}<span>{text}</span></div>'
        )
    return "<h3>Tier fill</h3>" + ("".join(rows) or '<p class="absent">not reported</p>')


def _hits(report: Report) -> str:
    title = "<h3>Hit ratio by tier, since the source started</h3>"
    if not (ratios := hit_ratios(report)):
        idle = report.prefix_cache is not None and report.prefix_cache.query_tokens == 0
        return f'{title}<p class="absent">{"no lookups yet" if idle else "not reported"}</p>'
    return title + "".join(
        f'<div class="row {tier}" data-hits="{tier}"><span>{tier}</span>{_bar([("pinned", ratio)])}'
        f"<span>{escape(percent(ratio))}</span></div>"
        for tier, ratio in ratios.items()
    )


def _layers(report: Report) -> str:
    rows = report.residency.per_layer or [] if report.residency else []
    stats = {row.global_layer: row.stats or NO_STATS for row in rows}
    unit = "bytes" if any(_amounts(each, "bytes") for each in stats.values()) else "blocks"
    amounts = {layer: _amounts(each, unit) for layer, each in stats.items()}
    if not any(amounts.values()):
        return '<h3>Layers</h3><p class="absent">not reported</p>'
    tallest = max(sum(tiers.values()) for tiers in amounts.values())
    show = format_size if unit == "bytes" else "{:,} blocks".format
    columns = []
    for layer, tiers in amounts.items():
        label = ", ".join(f"{tier} {show(amount)}" for tier, amount in tiers.items()) or "not reported"
        parts = "".join(
            f'<i class="{tier}" style="height:{amount / tallest * 100:.1f}%"></i>'
            for tier, amount in tiers.items()
            if amount
        )
        columns.append(f'<div class="{"" if tiers else "unknown"}" title="layer {layer}: {label}">{parts}</div>')
    more = report.residency and report.residency.per_layer_overflow_layers
    legend = "".join(f'<span class="key {tier}">{tier}</span>' for tier in _LAYER_TIERS)
    return (
        f'<h3>Layers, in {unit}</h3><div class="layers">{"".join(columns)}</div>'
        f'<p class="quiet">{legend} layers {min(amounts)} to {max(amounts)}'
        f"{f', and {more:,} more not drawn' if more else ''} · the fullest holds {show(tallest)}</p>"
    )


def _amounts(stats: CacheLayerResidencyStats, unit: str) -> dict[str, int]:
    field = "current_{}_bytes" if unit == "bytes" else "{}_blocks"
    amounts = {tier: getattr(stats, field.format(tier)) for tier in _LAYER_TIERS}
    return {tier: amount for tier, amount in amounts.items() if amount is not None}


def _misleading(found: Diagnosis) -> str:
    rows = "".join(
        f"<tr><td><code>{escape(figure.metric)}</code></td><td>{figure.shown:.4g}</td>"
        f"<td>{'unknown' if figure.true is None else f'{figure.true:.4g}'}</td><td>{escape(figure.why)}</td></tr>"
        for figure in found.misleading
    )
    head = "<tr><th>On the engine's own page</th><th>It says</th><th>True</th><th>Why</th></tr>"
    return f"<h3>Misleading figures</h3><table>{head}{rows}</table>" if rows else ""

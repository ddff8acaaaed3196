"""The Layers dashboard: which layers are offloaded, and which of them inference waits for."""

from dataclasses import replace

from ..reports.layers import RESIDENCY_TIERS
from .panels import BYTE_RATE, BYTES, COUNT, RATE, RATIO, Column, Panel, build, graph, listing, number
from .promql import ratio, total
from .scopes import GRAPH, NOW

_GRAPH, _NOW = (replace(scope, matchers=(*scope.matchers, 'layer=~"$layer"')) for scope in (GRAPH, NOW))
# Layer 3 of one model has nothing to do with layer 3 of another.
_EACH = "model, layer"
_LEGEND = "{{model}} layer {{layer}}"


def _column(title: str, unit: str, name: str, *matchers: str, how: str = "sum") -> Column:
    read = _NOW.rate if name.endswith("_total") else _NOW.series
    query = total(read(f"kvcache_layer_{name}", *matchers), _EACH, how)
    # Grafana sorts labels as text, so layers are padded to three digits.
    for digits in ("[0-9]", "[0-9]{2}"):
        query = f'label_replace({query}, "layer", "0$1", "layer", "({digits})")'
    return Column(title, unit, query)


def _table(title: str, description: str, *columns: Column) -> list[Panel]:
    return [listing(title, description, ("model", "layer"), *columns, sort="layer")]


def layers() -> str:
    held = _GRAPH.series("kvcache_layer_tier_bytes")
    on_device = _GRAPH.series("kvcache_layer_tier_bytes", 'tier="device"')
    own_rows = NOW.series("kvcache_layer_tier_bytes", 'layer!="overflow"')
    now = [
        number(
            "Layers reported",
            "Layers with a row of their own. Only pushed reports have any, and --no-collector.layers drops them.",
            COUNT,
            total(total(own_rows, _EACH, "group"), how="count"),
        ),
        number(
            "Layers in the overflow row",
            "Layers past the lowest 128, which share the row 'overflow': the most for any one source.",
            COUNT,
            total(NOW.series("kvcache_overflow_layers"), how="max"),
        ),
    ]
    history = [
        graph(
            "Share on the device",
            "Which layers are offloaded? Each layer's bytes on the device, as a share of its bytes in all tiers.",
            RATIO,
            {_LEGEND: ratio(total(on_device, _EACH), total(f"{held} and ignoring (tier) {on_device}", _EACH))},
            empty="empty or not reported",
        ),
        graph(
            "Time spent waiting",
            "Which layers does inference wait for? The share of a source's time, for the source that waits longest.",
            RATIO,
            {_LEGEND: total(_GRAPH.rate("kvcache_layer_transfer_wait_seconds_total"), _EACH, "max")},
            top=0.01,
        ),
        graph(
            "Bytes moved",
            "Which layers cause the traffic between tiers?",
            BYTE_RATE,
            {_LEGEND: _GRAPH.sum("kvcache_layer_transfer_bytes_total", _EACH)},
        ),
    ]
    placement = _table(
        "Where each layer lives",
        "How much of each layer is in each tier? Sliding-window layers stay small.",
        *(_column(tier, BYTES, "tier_bytes", f'tier="{tier}"') for tier in RESIDENCY_TIERS),
        *(_column(f"{tier} blocks", COUNT, "tier_blocks", f'tier="{tier}"') for tier in RESIDENCY_TIERS),
        _column("tokens", COUNT, "logical_tokens"),
        _column("sealed", COUNT, "sealed_blocks"),
        _column("protected", COUNT, "protected_blocks"),
        _column("tails", BYTES, "mutable_tail_bytes"),
    )
    transfers = _table(
        "What each layer moves",
        "Which layers miss the device, wait or fail? Rates are over 5 minutes.",
        _column("found on device", RATE, "demand_hits_total"),
        _column("missed", RATE, "demand_misses_total"),
        _column("still in transfer", RATE, "in_flight_waits_total"),
        _column("promoted", RATE, "promotions_total"),
        _column("demoted", RATE, "demotions_total"),
        _column("blocks in flight", COUNT, "in_flight_blocks"),
        _column("bytes in flight", BYTES, "in_flight_bytes"),
        _column("failed", RATE, "failures_total"),
    )
    attention = _table(
        "What each layer's attention reads",
        "Which layers read the most KV, and need the most working memory? Rates are over 5 minutes.",
        *(
            _column(f"{phase} {what}", unit, f"full_attention_{what}_total", f'phase="{phase}"')
            for phase in ("prefill", "decode")
            for what, unit in (("bytes", BYTE_RATE), ("blocks", RATE))
        ),
        _column("peak working memory", BYTES, "attention_scratch_peak_bytes", how="max"),
    )
    return build(
        "layers",
        "Which layers of a model are offloaded, and which of them inference waits for.",
        {"Layers": [now, history], "Now": [placement, transfers, attention]},
        layer=GRAPH.series("kvcache_layer_tier_bytes"),
    )

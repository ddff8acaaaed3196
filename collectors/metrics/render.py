"""Rendering samples as Prometheus text or OpenMetrics.

This is written by hand because it is many times faster than prometheus-client. A property test checks that both agree.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from ..rows import Metric
from .samples import LayerSamples, Sample


def by_metric(samples: Iterable[Sample | LayerSamples]) -> dict[Metric, list[Sample | LayerSamples]]:
    """Group samples by family, as both formats require."""
    families: dict[Metric, list[Sample | LayerSamples]] = {}
    for sample in samples:
        families.setdefault(sample.metric, []).append(sample)
    return families


def render(samples: Iterable[Sample | LayerSamples], openmetrics: bool) -> Iterator[bytes]:
    """The page, a family at a time, so that a compressor never needs the whole of it in memory."""
    for metric, members in by_metric(samples).items():
        name = metric.name.encode()
        family = name.removesuffix(b"_total") if openmetrics and metric.type == "counter" else name
        lines = [b"# HELP %s %s\n# TYPE %s %s\n" % (family, metric.help.encode(), family, metric.type.encode())]
        for sample in members:
            labels = sample.identity.text + sample.labels.text
            if isinstance(sample, LayerSamples):
                # For speed, one % fills in all the values, and one replace gives every line its start.
                start = b'%s{%s,layer="' % (name, labels[1:])
                template = _layer_template(sample.layers, "d" if sample.whole_numbers else "a")
                lines.append((template % sample.values).replace(b"\0", start))
            elif labels:
                lines.append(b"%s%s{%s} %a\n" % (name, sample.suffix.encode(), labels[1:], sample.value))
            else:
                lines.append(b"%s %a\n" % (name, sample.value))
        yield b"".join(lines)
    if openmetrics:
        yield b"# EOF\n"


@lru_cache(maxsize=256)
def _layer_template(layers: tuple[str, ...], conversion: str) -> bytes:
    """A line for each layer, with a NUL where its start goes. ``%d`` takes a third less time than ``%a`` does."""
    return "".join(f'\0{layer}"}} %{conversion}\n' for layer in layers).encode()

"""Samples as Prometheus text or OpenMetrics. A property test holds this equal to prometheus-client's rendering."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from ..snapshot import LayerSamples, Metric, Sample


def by_metric(samples: Iterable[Sample | LayerSamples]) -> dict[Metric, list[Sample | LayerSamples]]:
    """Both formats want a family's samples together."""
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
                # One % fills in every layer's value; one replace then puts the long, shared start on every line.
                start = b'%s{%s,layer="' % (name, labels[1:])
                template = _layer_template(sample.layers, "a" if b"seconds" in name else "d")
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
    """Whole numbers, as all but a layer's seconds are, take a third less time through ``%d`` than through ``%a``."""
    return "".join(f'\0{layer}"}} %{conversion}\n' for layer in layers).encode()

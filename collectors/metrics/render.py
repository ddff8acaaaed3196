"""Rendering samples as Prometheus text or OpenMetrics.

This is written by hand because it is many times faster than prometheus-client. A property test checks that both agree.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

import msgspec

from ..rows import Metric
from .samples import LayerSamples, Sample

_encode = msgspec.json.Encoder().encode


def by_metric(samples: Iterable[Sample | LayerSamples]) -> dict[Metric, list[Sample | LayerSamples]]:
    """Group samples by family, as both formats require."""
    families: defaultdict[Metric, list[Sample | LayerSamples]] = defaultdict(list)
    for sample in samples:
        families[sample.metric].append(sample)
    return families


def render(samples: Iterable[Sample | LayerSamples], openmetrics: bool) -> Iterator[bytes]:
    """The page in small parts, so that neither it nor a whole family of layers is ever in memory."""
    for metric, members in by_metric(samples).items():
        name, header = _header(metric, openmetrics)
        yield header
        if plain := [sample for sample in members if type(sample) is Sample]:
            yield _lines(name, plain)
        for sample in members[len(plain) :]:  # A family has only one of the two kinds.
            assert isinstance(sample, LayerSamples)
            start = b"\n%s{%s,layer=" % (name, (sample.identity.text + sample.labels.text)[1:])
            yield start[1:]
            yield _layer_values(sample).replace(b",", start)
            yield b"\n"
    if openmetrics:
        yield b"# EOF\n"


@lru_cache(maxsize=512)
def _header(metric: Metric, openmetrics: bool) -> tuple[bytes, bytes]:
    """A metric's name, and the two lines that start its family."""
    name = metric.name.encode()
    family = name.removesuffix(b"_total") if openmetrics and metric.type == "counter" else name
    return name, b"# HELP %s %s\n# TYPE %s %s\n" % (family, metric.help.encode(), family, metric.type.encode())


def _lines(name: bytes, samples: list[Sample]) -> bytes:
    """A family's lines. Each of their parts is put in place for all lines at once."""
    labels = [(sample.identity.text + sample.labels.text)[1:] for sample in samples]
    parts = [name, b"", b"{", b"", b"} ", b"", b"\n"] * len(samples)
    parts[1::7] = [sample.suffix for sample in samples]
    parts[3::7] = labels
    parts[5::7] = _encode([sample.value for sample in samples])[1:-1].split(b",")
    return b"".join(parts) if all(labels) else b"".join(parts).replace(name + b"{} ", name + b" ")


def _layer_values(sample: LayerSamples) -> bytes:
    """The ends of the layers' lines, as ``"0"} 5,"1"} 7``. Going through JSON takes no Python step for each value."""
    text = _encode(sample.by_layer)[1:-1].replace(b":", b"} ")
    # JSON writes infinity as null. A sum of seconds in the overflow row can reach it.
    return text.replace(b"null", b"+Inf") if text.endswith(b"null") else text

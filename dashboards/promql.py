"""The queries that dashboards and rules share. None turns a missing series into a number."""

from dataclasses import dataclass

from ..collectors.metrics.table import METRICS

_SUFFIXES = {"histogram": ("_bucket", "_count", "_sum"), "summary": ("_count", "_sum")}
_NAMES = {"up"} | {metric.name + suffix for metric in METRICS for suffix in _SUFFIXES.get(metric.type, ("",))}

# The labels that tell scrape targets apart. Outside Kubernetes some are missing on both sides, and still match.
TARGET = "cluster, namespace, pod, job, instance"
SOURCE = f"{TARGET}, source"
# One source can have many caches: its ranks, its models, or the engines on a page that it reads.
CACHE = f"{SOURCE}, model, dp_rank"

QUERIES = "kvcache_prefix_query_tokens_total"
HITS = "kvcache_prefix_hit_tokens_total"
PINNED = "kvcache_tier_pinned_ratio"
RESIDENT = "kvcache_tier_resident_ratio"


def total(expression: str, by: str = "", how: str = "sum") -> str:
    return f"{how} by ({by}) ({expression})" if by else f"{how}({expression})"


def ratio(part: str, whole: str) -> str:
    """A ratio, which is empty where ``whole`` is 0, since an idle cache has no hit ratio."""
    return f"{part} / ({whole} > 0)"


@dataclass(frozen=True)
class Scope:
    """Which series a query reads, and over what window it takes rates."""

    matchers: tuple[str, ...] = ()
    window: str = "5m"

    def series(self, name: str, *matchers: str) -> str:
        if name not in _NAMES:
            raise ValueError(f"{name} is not a metric of collectors/table.py")
        inside = ", ".join((*matchers, *self.matchers))
        return f"{name}{{{inside}}}" if inside else name

    def rate(self, name: str, *matchers: str) -> str:
        """A rate that ends when its counter does. A plain rate would sink to 0 over the length of the window."""
        series = self.series(name, *matchers)
        return f"(rate({series}[{self.window}]) and {series})"

    def sum(self, name: str, by: str = "") -> str:
        """A gauge's total, or that of a counter's rate."""
        return total(self.rate(name) if name.endswith("_total") else self.series(name), by)

    def fill(self, name: str, by: str = "", *matchers: str) -> str:
        """The mean of a tier's ratio. It is weighted by capacity if all members of a group give one in the same unit.

        Weighting only some would drop the others from the mean without a trace.
        """
        share = self.series(name, *matchers)
        means = []
        for unit in ("bytes", "tokens"):
            size = self.series(f"kvcache_tier_capacity_{unit}", *matchers)
            weighted = ratio(total(f"{share} * {size}", by), total(f"{size} and {share}", by))
            means.append(f"({weighted} unless on ({by}) ({share} unless {size}))")
        return "\nor ".join([*means, total(share, by, "avg")])

    def hits(self, by: str = "", among: str = "") -> str:
        """Tokens hit per second. ``among`` keeps only the sources that also have that series."""
        return total(f"{self.rate(HITS)} and ignoring (tier) {self.series(QUERIES)}{_among(among)}", by)

    def queries(self, by: str = "", among: str = "") -> str:
        """Tokens looked up per second. A source that counts no hits is left out, or it would read as all misses."""
        return total(f"{self.rate(QUERIES)} and ignoring (tier) {self.series(HITS)}{_among(among)}", by)

    def hit_ratio(self, by: str = "", among: str = "") -> str:
        return ratio(self.hits(by, among), self.queries(by, among))

    def mean(self, summary: str, by: str = "") -> str:
        """The mean of a summary's latest observations."""
        return ratio(*(total(self.rate(f"{summary}_{part}"), by) for part in ("sum", "count")))

    def sidecars(self) -> str:
        """``up`` of the targets that are ours: those of the job ``kvgauge``, and any that answered as one in a day."""
        named = self.series("up", 'job="kvgauge"')
        seen = f"last_over_time({self.series('kvgauge_build_info')}[1d])"
        return f"({named} or ({self.series('up')} and on ({TARGET}) {seen}))"


def _among(series: str) -> str:
    return f" and on ({CACHE}) {series}" if series else ""

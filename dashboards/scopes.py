"""The dashboards' variables, as the scopes that their queries use."""

from dataclasses import replace

from .promql import Scope

TARGETS = Scope(('namespace=~"$namespace"', 'pod=~"$pod"', 'instance=~"$instance"'), "$__rate_interval")
# For the series that carry no model.
SOURCES = replace(TARGETS, matchers=(*TARGETS.matchers, 'source=~"$source"'))
GRAPH = replace(SOURCES, matchers=(*SOURCES.matchers, 'model=~"$model"'))
NOW = replace(GRAPH, window="5m")

EACH_SOURCE = "cluster, namespace, pod, instance, via, source, model, dp_rank"
SOURCE_LEGEND = "{{where}} {{source}} {{model}} {{rank}}"


def without_repeated_source(expression: str) -> str:
    """Drops the source NAMESPACE/POD from the series of the chart's collector, which have those two labels anyway."""
    both = f'label_join({expression}, "source", " ", "via", "source")'
    return f'label_replace({both}, "source", "$1", "source", "collector [^/]+/[^/]+|[^ ]* (.*)")'


def located(expression: str) -> str:
    """Adds two labels for legends: ``rank``, and ``where``, which is the pod, or outside Kubernetes the instance."""
    ranked = f'label_replace({without_repeated_source(expression)}, "rank", "rank $1", "dp_rank", "(.+)")'
    both = f'label_join({ranked}, "where", " ", "pod", "instance")'
    return f'label_replace({both}, "where", "$1", "where", " ?([^ ]*).*")'

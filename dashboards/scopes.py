"""The dashboards' variables, as the scopes that their queries use."""

from dataclasses import replace

from .promql import Scope

TARGETS = Scope(('namespace=~"$namespace"', 'pod=~"$pod"', 'instance=~"$instance"'), "$__rate_interval")
# For the series that carry no model.
SOURCES = replace(TARGETS, matchers=(*TARGETS.matchers, 'source=~"$source"'))
GRAPH = replace(SOURCES, matchers=(*SOURCES.matchers, 'model=~"$model"'))
NOW = replace(GRAPH, window="5m")

EACH_SOURCE = "cluster, namespace, pod, instance, source, model, dp_rank"
SOURCE_LEGEND = "{{where}} {{source}} {{model}} {{dp_rank}}"


def located(expression: str) -> str:
    """Adds the label ``where`` for legends: the pod, or outside Kubernetes the instance."""
    both = f'label_join({expression}, "where", " ", "pod", "instance")'
    return f'label_replace({both}, "where", "$1", "where", " ?([^ ]*).*")'

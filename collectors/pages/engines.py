"""Splitting a page of many engines, such as Prometheus's federation or a router's, into one page for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..adapter import Adapter
from ..page import LabelRoles, Page, numeric_order

# The labels by which Prometheus, an OpenTelemetry collector or a router says which engine a series came from.
ENGINE_LABELS = (
    *("pod", "exported_pod", "kubernetes_pod_name", "k8s_pod_name"),
    *("instance", "exported_instance", "service_instance_id"),
    *("worker_addr", "server"),
)
# A pod's name or address can recur in another cluster or namespace, so its name begins with those.
PLACE_LABELS = ("cluster", "k8s_cluster_name", "namespace", "exported_namespace", "k8s_namespace_name")


@dataclass(frozen=True)
class EnginePage:
    """One engine's part of a page. ``name`` is empty on an engine's own page.

    The name is made of the engine's own labels, so it stays the same while other engines come and go.
    """

    name: str
    page: Page
    adapter: Adapter
    companions: Sequence[Adapter]


def split_engines(page: Page, adapters: Sequence[Adapter]) -> list[EnginePage]:
    """The engines on a page, in the order of their names."""
    present = [adapter for adapter in adapters if adapter.recognises(page.names)]
    engines = [
        engine
        for name, part in _places(page)
        # What is declared on the page says nothing about any one of the engines that it joins.
        for engine in _engines_at(name, replace(part, names=part.series.keys()) if name else part, present)
    ]
    if present and not engines:  # It has none of the series that we read, and its adapter can say why.
        first = min(present, key=lambda adapter: adapter.companion)
        return [EnginePage("", page, first, ())]
    return sorted(engines, key=lambda engine: (numeric_order(engine.name), engine.adapter.backend))


def _places(page: Page) -> list[tuple[str, Page]]:
    """The parts of a page by where they came from. An engine's own page has no name, even if it has a namespace."""
    labels = page.labels()
    if labels.isdisjoint(ENGINE_LABELS):
        return _named(page, (), PLACE_LABELS)
    return _named(page, [label for label in (*PLACE_LABELS, *ENGINE_LABELS) if label in labels], ())


def _engines_at(name: str, page: Page, adapters: Sequence[Adapter]) -> Iterator[EnginePage]:
    """The engines behind one address. There are several if a program such as Ray or llama-swap runs them."""
    found = [adapter for adapter in adapters if adapter.recognises(page.only(adapter.families).series)]
    mains = [adapter for adapter in found if not adapter.companion] or found[:1]
    companions = [adapter for adapter in found if adapter not in mains]
    for adapter in mains:
        own = page.only(adapter.families)
        # A label that only some series have is not an engine's: a user may have put it on requests.
        labels = [label for label in adapter.labels.engines if ("",) not in own.split(label)]
        parts = _named(own, labels, adapter.labels.tie_breakers)
        if len(parts) <= 1:
            yield EnginePage(join_names(name, *(inner for inner, _ in parts)), page, adapter, companions)
            continue
        # A companion's series, and a start time, go with the engine whose labels they have.
        shared = dict(_named(page, labels, adapter.labels.tie_breakers))
        for inner, part in parts:
            yield EnginePage(join_names(name, inner), shared.get(inner, part), adapter, companions)


def _named(page: Page, labels: Sequence[str], tie_breakers: Sequence[str]) -> list[tuple[str, Page]]:
    named = []
    for values, part in page.split(*labels).items():
        differing = [label for label in tie_breakers if len(part.label_values(label)) > 1]
        ties = part.split(*differing) if differing else {(): part}
        named += [(join_names(*tie, *values), each) for tie, each in ties.items()]
    return named


def split_models(page: Page, roles: LabelRoles) -> dict[str, Page]:
    """A page for each model. Where there are several, a series that names none is kept only if it is a setting."""
    page = replace(page, roles=roles)
    pages: dict[str, Page] = {}
    for values, part in page.split(*roles.models).items():
        model = next(filter(None, values), "")
        pages[model] = pages[model].plus(part) if model in pages else part
    if len(pages.keys() - {""}) <= 1:
        return {max(pages, default=""): page}
    if unnamed := pages.pop("", None):
        pages = {model: part.plus(unnamed.settings()) for model, part in pages.items()}
    return {model: pages[model] for model in sorted(pages)}


def join_names(*parts: str | None) -> str:
    return "/".join(filter(None, parts))

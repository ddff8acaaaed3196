"""What users' programs, queries and manifests rely on. The chart's values are in helm/test_values.py."""

import dataclasses
import importlib
import inspect
import json
from unittest.mock import Mock

import click
import msgspec

from kvgauge.cli import main
from kvgauge.collectors.diagnosis import Status
from kvgauge.collectors.metrics import table
from kvgauge.collectors.signals import SIGNALS
from kvgauge.exporter.routes.push import PushRoutes
from kvgauge.exporter.routes.web import WebRoutes
from kvgauge.exporter.sources.pushed import PushedReports
from kvgauge.reports import Report
from tests.dashboards.support import RULES
from tests.support.tools import ROOT, run
from tests.support.web import Scrape

PROMISED = ROOT / "tests/surface.txt"
FIXED_LABELS = {"tier", "kind", "state", "operation", "phase", "scale", "reason", "le"}


def metrics():
    """From the golden scrape, which has every field of a report, and from the table for the exporter's own."""
    for sample in Scrape((ROOT / "tests/exporter/golden.prom").read_text()).samples:
        labels = [
            f'{name}="{value}"' if name in FIXED_LABELS else name for name, value in sorted(sample.labels.items())
        ]
        if sample.labels.get("source") != "idle":
            yield f"metric {sample.name}{{{','.join(labels)}}}"
    for metric, labels in table.EXPORTER_METRICS.items():
        yield f"metric {metric.name}{{{','.join(labels)}}}"
    for rule in RULES:
        yield f"rule {rule.get('alert') or rule['record']}"


def flags():
    for name in main.list_commands(None):
        for parameter in main.get_command(None, name).params:
            if not isinstance(parameter, click.Option):
                yield f"argument {name} {parameter.name}"
                continue
            facts = parameter.to_info_dict()
            default = "" if facts["default"] is None else f" = {facts['default']}"
            yield f"flag {name} {'/'.join(parameter.opts + parameter.secondary_opts)} ${parameter.envvar}{default}"
            yield from (f"choice {name} {parameter.opts[0]} {each}" for each in facts["type"].get("choices", ()))


def routes():
    listeners = {"web": WebRoutes(Mock(), {}, "/metrics"), "push": PushRoutes(PushedReports(1, 1), 1, (), None)}
    for name, listener in listeners.items():
        for route in listener.application().router.routes():
            if route.method not in ("HEAD", "*"):
                yield f"route {name} {route.method} {route.resource.canonical}"


def fields(kind, path):
    """The leaves of a type that travels as JSON, and the words that its keys and values may be."""
    match kind:
        case msgspec.inspect.UnionType(types=(inner, _)) | msgspec.inspect.CollectionType(item_type=inner):
            yield from fields(inner, path)
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield from fields(field.type, f"{path}.{field.name}")
        case msgspec.inspect.DictType():
            yield from (f"{path} key {word}" for word in getattr(kind.key_type, "values", ()))
            yield from fields(kind.value_type, f"{path}.*")
        case msgspec.inspect.LiteralType():
            yield from (f"{path} value {word}" for word in kind.values)
        case _:
            yield f"{path} {type(kind).__name__.removesuffix('Type').lower()}"


def arguments(name, function):
    yield f"python {name}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        if parameter.name != "self":
            yield f"python {name}({parameter.replace(annotation=parameter.empty)}){place}"


def python_names():
    public = {}
    for package in ("reports", "collectors", "engine"):
        module = importlib.import_module(f"kvgauge.{package}")
        public |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    for name, thing in public.items():
        if not inspect.isclass(thing):
            yield from arguments(name, thing)
        elif issubclass(thing, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-2])
        elif issubclass(thing, msgspec.Struct):
            yield f"python {name}"  # Its arguments are the report's fields.
        else:
            yield from arguments(name, thing)
            for member, value in vars(thing).items():
                if member.startswith("_") or (dataclasses.is_dataclass(thing) and member in thing.__dataclass_fields__):
                    continue
                yield from arguments(f"{name}.{member}", value) if callable(value) else [f"python {name}.{member}"]


def size_keys():
    found = json.loads(run("size", "-", "--json", input='{"input_length": 1, "hash_ids": [1]}').stdout)
    yield from (f"json size.{key}" for key in found)
    yield from (f"json size.curve.{key}" for key in found["curve"][0])


def surface():
    wire = fields(msgspec.inspect.type_info(Report), "json report")
    diagnosis = fields(msgspec.inspect.type_info(Status), "json doctor")
    signals = (f"json doctor.sources.signals key {name}" for name in SIGNALS)
    return {*signals, *metrics(), *flags(), *routes(), *wire, *diagnosis, *size_keys(), *python_names()}


def test_nothing_that_was_promised_is_gone_and_all_that_is_public_is_promised():
    promised, current = set(PROMISED.read_text().splitlines()), surface()
    assert sorted(promised - current) == [], "this would break users; keep the old form working"
    assert sorted(current - promised) == [], f"add these lines to {PROMISED.name}"

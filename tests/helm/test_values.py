"""The chart's values: their names, and what is refused."""

import json
import tomllib

import pytest
import yaml

from kvgauge.reports.types import MAX_NAME_LENGTH
from tests.support.kubernetes import CHART, EXAMPLE_VALUES, Refused, render, run
from tests.support.tools import ROOT

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
ENGINE = {"engine": {"image": "e"}}
PERSISTENT = {"persistence": {"enabled": True}}
UPSTREAM = {"name": "a", "url": "http://127.0.0.1:8000/metrics"}


def mappings(schema=SCHEMA, path=()):
    """Each mapping whose keys the schema lists, with its path. A list's item is at 0."""
    if "$ref" in schema:
        schema = SCHEMA["definitions"][schema["$ref"].rpartition("/")[2]]
    if "items" in schema:
        yield from mappings(schema["items"], (*path, 0))
    if "properties" in schema:
        yield path, schema
        for key, child in schema["properties"].items():
            yield from mappings(child, (*path, key))


def test_the_names_of_the_values_stay():
    names = [".".join(map(str, (*path, key))) for path, schema in mappings() for key in schema["properties"]]
    promised = (ROOT / "tests/helm/value-names.txt").read_text().split()
    assert sorted(name.replace(".0", "[]") for name in names) == promised, "add to value-names.txt; never take away"


def test_values_yaml_shows_every_value():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    for path, schema in mappings():
        if 0 not in path and path[-1:] != ("resources",):
            section = defaults
            for key in path:
                section = section[key]
            assert set(section) == set(schema["properties"]) - {"global"} - (set() if path else {"enabled"}), path


@pytest.mark.parametrize("path", [path for path, _ in mappings()], ids=lambda path: ".".join(map(str, path)) or "top")
def test_a_misspelt_key_is_refused_by_name(path):
    values = {"misspelt": True}
    for key in reversed(path):
        values = [values] if key == 0 else {key: values}
    with pytest.raises(Refused, match="misspelt"):
        render(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"workload": {"kind": "StatefulSet"}}, "workload.kind"),
        ({"workload": {"kind": "Job"}, "sidecar": {"native": False}}, "a Job needs a native sidecar"),
        ({"sidecar": {"shutdownWaitSeconds": "30s"}}, "shutdownWaitSeconds"),
        ({"sidecar": {"webConfig": {"tls": True}}}, "needs sidecar.webConfig.secretName"),
        ({"push": {"source": "x" * (MAX_NAME_LENGTH + 1)}}, "push.source"),
        ({"push": {"port": 19840}}, "sidecar.port and push.port both use port 19840"),
        ({"engine": {"ports": [{"name": "http", "containerPort": 19841}]}}, "push.port and engine.ports both use"),
        ({"podMonitor": {"enabled": True}, "scrapeAnnotations": {"enabled": True}}, "scraped twice"),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["Full"]}}, 'names "Full", but .* KVCacheSaturated'),
        ({"workload": {"kind": "None"}, "networkPolicy": {"enabled": True}}, "would close the engine's own ports"),
        (ENGINE | {"networkPolicy": {"enabled": True}}, "would close the engine's own ports"),
        ({"sidecar": {"image": {"repository": "localhost:5000/kvgauge:0.1.0"}}}, "put that in sidecar.image.tag"),
        ({"engine": {"args": ["serve-model", "m"]}, "networkPolicy": {"enabled": True}}, "would close the engine's"),
        (PERSISTENT | {"workload": {"replicas": 2}}, "one volume for one pod"),
        (PERSISTENT | {"workload": {"kind": "None"}}, "for the chart's own pod"),
        (PERSISTENT | {"engine": {"volumeMounts": [{"name": "a", "mountPath": "/data"}]}}, "mounted at /data"),
        ({"persistence": {"size": "20GiB"}}, "persistence.size"),
        ({"upstreams": [UPSTREAM]}, "set engine.image"),
        (ENGINE | {"upstreams": [UPSTREAM | {"url": "localhost:8000"}]}, "upstreams.0.url"),
        (ENGINE | {"upstreams": [UPSTREAM | {"name": "a=b"}]}, "upstreams.0.name"),
        (ENGINE | {"upstreams": [UPSTREAM, UPSTREAM]}, 'two upstreams are named "a"'),
        (ENGINE | {"upstreams": [UPSTREAM], "push": {"expect": ["a"]}}, "take it out of push.expect"),
        (ENGINE | {"upstreams": [UPSTREAM], "events": {"upstream": "b"}}, "no upstream has that name"),
        (ENGINE | {"upstreams": [UPSTREAM], "events": {"upstream": "a"}}, "add --kv-events-config"),
        (
            EXAMPLE_VALUES["vllm"]
            | {"events": {"upstream": "vllm", "shared": True}, "networkPolicy": {"enabled": True}},
            "name your router in networkPolicy.eventsFrom",
        ),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(values, message):
    with pytest.raises(Refused, match=message):
        render(values)


@pytest.mark.parametrize("example", ["defaults", *EXAMPLE_VALUES])
def test_helm_lint(example):
    said = run("helm", "lint", "--strict", CHART, "-f", "-", stdin=EXAMPLE_VALUES.get(example, {}))
    assert "0 chart(s) failed" in said


def test_the_chart_runs_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version

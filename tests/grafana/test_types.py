"""The dashboards' JSON against the TypeScript types that Grafana publishes."""

import copy
import json
import re
import subprocess
from collections import defaultdict

import pytest

from tests.dashboards.support import BOARDS
from tests.grafana.browser import NODE_MODULES
from tests.support.tools import tool

PANEL_TYPES = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries"}
PLUGIN_TYPES = "@grafana/schema/dist/esm/raw/composable"
PANEL_IMPORTS = "".join(
    f"import type * as {kind} from '{PLUGIN_TYPES}/{kind}/panelcfg/x/{name}PanelCfg_types.gen';\n"
    for kind, name in PANEL_TYPES.items()
)
# JSON has strings where the types have enumerations, and Grafana fills in whatever key is left out.
PREAMBLE = """
import type { Dashboard, FieldConfig, Panel, RowPanel } from '@grafana/schema';
import type { PromQuery } from '@grafana/prometheus';
type Json<T> = unknown extends T ? unknown : T extends string ? `${T}`
  : T extends object ? { [Key in keyof T]?: Json<T[Key]> } : T;
"""

# Each is a path into a dashboard, where a panel is found by its title, and a wrong value to put there.
MISTAKES = {
    "a key of the dashboard": (["refreshEvery"], "30s"),
    "a variable's order": (["templating", "list", 1, "sort"], "natural"),
    "a key of a panel": (["Pinned", "titel"], "Pinned"),
    "a figure's colour mode": (["Pinned", "options", "colorMode"], "values"),
    "the text for no value": (["Pinned", "fieldConfig", "defaults", "emptyText"], "none"),
    "a key of a query": (["Pinned", "targets", 0, "legend"], "pinned"),
    "a graph's gaps": (["Sequences", "fieldConfig", "defaults", "custom", "spanNulls"], "never"),
    "a legend's place": (["Sequences", "options", "legend", "placement"], "left"),
    "an override's setting": (["Sources", "fieldConfig", "overrides", 0, "properties", 0, "id"], "custom.wide"),
}


def declarations(dashboard):
    """Each part of a dashboard, with its type. The type of a panel leaves the parts of its plugin open."""
    yield "Dashboard", dashboard | {"panels": []}
    for panel in dashboard["panels"]:
        kind = panel["type"]
        if kind == "row":
            yield "RowPanel", panel
            continue
        yield "Panel", panel
        yield f"{kind}.Options", panel["options"]
        yield "PromQuery[]", panel["targets"]
        settings = [panel["fieldConfig"]["defaults"]]
        for override in panel["fieldConfig"]["overrides"]:
            for each in override["properties"]:
                group, _, name = each["id"].rpartition(".")
                settings.append({group: {name: each["value"]}} if group else {name: each["value"]})
        custom = "never" if kind == "stat" else f"{kind}.FieldConfig"
        yield f"(Omit<FieldConfig, 'custom'> & {{ custom: {custom} }})[]", settings


def typescript(dashboard):
    lines = (f"({json.dumps(part)}) satisfies Json<{kind}>;\n" for kind, part in declarations(dashboard))
    return PANEL_IMPORTS + PREAMBLE + "".join(lines)


def with_mistake(path, value):
    dashboard = copy.deepcopy(BOARDS["overview"])
    panels = {panel["title"]: panel for panel in dashboard["panels"]}
    place = panels if path[0] in panels else dashboard
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return dashboard


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """The compiler's errors for each dashboard and each mistake, from one run."""
    folder = tmp_path_factory.mktemp("types")
    (folder / "node_modules").symlink_to(NODE_MODULES)
    dashboards = BOARDS | {name: with_mistake(*mistake) for name, mistake in MISTAKES.items()}
    for name, dashboard in dashboards.items():
        (folder / f"{name}.ts").write_text(typescript(dashboard))
    options = [
        "--noEmit",
        "--strict",
        "--skipLibCheck",
        "--module",
        "preserve",
        "--target",
        "esnext",
        "--types",
        "react",
    ]
    command = [tool("node"), NODE_MODULES / "typescript/bin/tsc", *options, *(f"{name}.ts" for name in dashboards)]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    found = defaultdict(list)
    for name, message in re.findall(r"^(.*)\.ts\(\d+,\d+\): error (.*(?:\n .*)*)", printed, re.MULTILINE):
        found[name].append(message)
    assert found and set(found) <= set(dashboards), printed
    return found


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_has_grafanas_types(complaints, name):
    assert complaints[name] == []


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_is_found(complaints, name):
    assert len(complaints[name]) > len(complaints["overview"])

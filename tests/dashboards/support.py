"""The committed dashboards and rules, read as Grafana and Prometheus would read them."""

import json
import re
import subprocess

import yaml

from tests.support.tools import ROOT, tool

BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "dashboards/grafana").glob("*.json"))}
PANELS = {
    f"{name}/{panel['title']}": panel
    for name, board in BOARDS.items()
    for panel in board["panels"]
    if panel["type"] != "row"
}
RULE_FILE = ROOT / "dashboards/prometheus/rules.yml"
RULES = [rule for group in yaml.safe_load(RULE_FILE.read_text())["groups"] for rule in group["rules"]]
ALERTS = [rule["alert"] for rule in RULES if "alert" in rule]


def metric_names(expression):
    return set(re.findall(r"(?<![\w:])kv(?:cache|gauge)_\w+(?![\w:])", expression))


def interpolate(name, expression, **chosen):
    """The expression with the variables of the dashboard ``name``: All, where none is chosen."""
    variables = BOARDS[name]["templating"]["list"]
    values = {variable["name"]: variable["allValue"] for variable in variables if variable["type"] == "query"}
    values |= {"__rate_interval": "5m", "__range": "1h"} | chosen
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], expression)


def queries(panel, **chosen):
    """A panel's queries, by legend or else by letter."""
    return {
        target.get("legendFormat", target["refId"]): interpolate(panel.partition("/")[0], target["expr"], **chosen)
        for target in PANELS[panel]["targets"]
    }


def promtool(*arguments):
    result = subprocess.run([tool("promtool"), *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

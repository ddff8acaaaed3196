"""The three kinds of panel, and the dashboard around them. They all show missing data as missing."""

import json
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple, get_args

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from ..reports.tiers import HIT_TIERS
from ..reports.types import MissCause
from .scopes import SOURCES, TARGETS

Panel = stat.Panel | timeseries.Panel | table.Panel

NOT_REPORTED = "not reported"
IDLE = "idle or not reported"
HIT = "hit"  # The legend of the hits, beside the causes of misses.
RATIO, BYTES, BYTE_RATE, COUNT, SECONDS, YES_OR_NO = "percentunit", "bytes", "binBps", "short", "s", "bool_yes_no"
# Grafana's own unit for a rate is written "c/s". After "count:" comes a name of our choice.
TOKENS, TOKEN_RATE, BLOCK_RATE, RATE = "count:tokens", "count:tokens/s", "count:blocks/s", "count:/s"
SOURCES_HEIGHT = 10  # A legend that names sources takes several lines.

_TAG = "kvgauge"
_WIDTH, _HEIGHT = 24, 9
_DATA_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
_TIER_COLORS = dict(zip(HIT_TIERS, ("blue", "green", "orange", "purple", "yellow"), strict=True))
_OUTCOME_COLORS = dict(
    zip((HIT, *get_args(MissCause)), ("green", "yellow", "blue", "red", "orange", "purple", "gray"), strict=True)
)
# The other columns share what is left. A longer name is wrapped, since the names of pods differ only at their ends.
_COLUMN_PIXELS = {
    "pod": 280,
    "source": 170,
    "model": 190,
    "state": 165,
    "dp_rank": 100,
    "backend": 110,
    "layer": 90,
    "sources": 100,
    "up": 70,
}
_LABEL_STYLE = {"custom.filterable": True, "custom.wrapText": True}
_COLUMN_STYLES: dict[str, dict[str, object]] = {
    RATIO: {"decimals": 1},
    YES_OR_NO: {
        "custom.cellOptions": {"type": "color-text"},
        "thresholds": {
            "mode": "absolute",
            "steps": [{"value": None, "color": "orange"}, {"value": 1, "color": "text"}],
        },
    },
}
_DASHED = {"custom.lineStyle": {"fill": "dash", "dash": [6, 6]}}


class Column(NamedTuple):
    """One column of a table panel, and its query."""

    title: str
    unit: str
    query: str


def number(
    title: str, description: str, unit: str, query: str, *, empty: str = NOT_REPORTED, warn_from: float | None = None
) -> Panel:
    """A panel with one current figure. A range query would go on showing a dead source's last value.

    A figure of ``warn_from`` or more is drawn as a warning.
    """
    steps = [model.Threshold(color="text"), *([model.Threshold(value=warn_from, color="orange")] if warn_from else [])]
    panel = (
        stat.Panel()
        .title(title)
        .description(description)
        .height(4)
        .unit(unit)
        .no_value(empty)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(_query(0, query).instant())
    )
    return panel.decimals(1) if unit == RATIO else panel


def graph(
    title: str,
    description: str,
    unit: str,
    lines: Mapping[str, str],
    *,
    empty: str = NOT_REPORTED,
    top: float = 1,
    reference: str | None = None,
) -> Panel:
    """A graph. ``lines`` maps legends to queries. They are never stacked, since a stack draws a missing member as 0.

    A ratio's axis reaches at least ``top``. ``reference`` is the legend of a line that the others often coincide with.
    It is dashed, and should come last, so that neither hides the other.
    """
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .height(_HEIGHT)
        .unit(unit)
        .no_value(empty)
        .span_nulls(False)
        .axis_soft_min(0)
        .line_width(2)
        .show_points(options.VisibilityMode.AUTO)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    )
    if unit == RATIO:
        panel.axis_soft_max(top)
    elif unit in (RATE, BLOCK_RATE):
        panel.axis_soft_max(0.1)  # Grafana would give a line of zeros an axis up to 100.
    for index, (legend, query) in enumerate(lines.items()):
        panel.with_target(_query(index, query).range().legend_format(legend))
    if reference:
        panel.override_by_name(reference, _properties(color={"mode": "fixed", "fixedColor": "text"}, **_DASHED))
    if any("{{where}}" in legend for legend in lines):
        panel.height(SOURCES_HEIGHT)
    if "{{cause}}" in lines:
        for outcome, color in _OUTCOME_COLORS.items():
            panel.override_by_name(outcome, _properties(color={"mode": "fixed", "fixedColor": color}))
    by_tier = [legend for legend in lines if "{{tier}}" in legend]
    if by_tier:
        # A tier has one colour on every panel, so a second query by tier is drawn with dashed lines.
        panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        for tier, color in _TIER_COLORS.items():
            panel.override_by_regexp(f"/.*\\b{tier}\\b.*/", _properties(color={"mode": "fixed", "fixedColor": color}))
        for legend in by_tier[1:]:
            panel.override_by_query(ascii_uppercase[list(lines).index(legend)], _properties(**_DASHED))
    return panel


def listing(
    title: str, description: str, labels: Sequence[str], *columns: Column, sort: str, empty: str = NOT_REPORTED
) -> Panel:
    """A table as of now: a row for each set of ``labels``, and a column for each query."""
    fields = ["Value"] if len(columns) == 1 else [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]]
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate([*labels, *fields])},
        "renameByName": {field: column.title for field, column in zip(fields, columns, strict=True)},
    }
    panel = table.Panel().title(title).description(description).height(_HEIGHT).no_value(empty).min_width(100)
    for index, column in enumerate(columns):
        panel.with_target(_query(index, column.query).instant().format(PromQueryFormat.TABLE))
        style = {"unit": column.unit, "custom.wrapHeaderText": True, **_COLUMN_STYLES.get(column.unit, {})}
        panel.override_by_name(column.title, _properties(**style))
    for label in labels:
        panel.override_by_name(label, _properties(noValue="-", unit="string", **_LABEL_STYLE))
    for name, width in _COLUMN_PIXELS.items():
        if name in (*labels, *(column.title for column in columns)):
            panel.override_by_name(name, _properties(**{"custom.width": width}))
    for name, settings in (("merge", {}), ("organize", layout), ("sortBy", {"sort": [{"field": sort}]})):
        panel.with_transformation(model.DataTransformerConfig(id_val=name, options=settings))
    return panel


def build(name: str, description: str, rows: Mapping[str, Sequence[Sequence[Panel]]], **variables: str) -> str:
    """A dashboard's JSON. Each titled row holds lines of panels, which share the width evenly.

    ``variables`` adds to the usual ones: a label, and the series that its values come from.
    """
    board = (
        dashboard.Dashboard(f"KV cache / {name.title()}")
        .uid(f"kvgauge-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("KV cache")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags([_TAG])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(
            dashboard.DatasourceVariable("datasource")
            .label("Data source")
            .type("prometheus")
            # Without exactly this choice, Grafana takes the first by name, and not its default data source.
            .current(model.VariableOption(text="default", value="default"))
        )
    )
    # A collector's own series name its pod, and those of its sources name their engines' pods.
    names = '__name__=~"kvgauge_build_info|kvcache_source_up"'
    usual = {
        "namespace": f"{{{names}}}",
        "pod": f"{{{names}, {TARGETS.matchers[0]}}}",
        "instance": f"{{{names}, {', '.join(TARGETS.matchers[:2])}}}",
        "source": TARGETS.series("kvcache_source_up"),
        "model": SOURCES.series("kvcache_source_info"),
    }
    for label, series in (usual | variables).items():
        board.with_variable(_variable(label, series))
    for title, lines in rows.items():
        board.with_row(dashboard.Row(title))
        for line in lines:
            for panel in line:
                board.with_panel(panel.datasource(_DATA_SOURCE).span(_WIDTH // len(line)))
    return json.dumps(_finish(json.loads(JSONEncoder().encode(board.build()))), indent=1, sort_keys=True) + "\n"


def _finish(board: dict[str, Any]) -> dict[str, Any]:
    """Numbers the panels, and drops defaults of the SDK that Grafana's schema lacks or that would hide the links."""
    for index, panel in enumerate(board["panels"], 1):
        panel["id"] = index
        panel.get("options", {}).pop("footer", None)
    for variable in board["templating"]["list"]:
        for key in ("auto", "auto_count", "auto_min"):
            variable.pop(key, None)
    for link in board["links"]:
        del link["placement"]
    return board


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.title())
        .datasource(_DATA_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # "All" must also match series that lack the label, which a list of values would not.
        .current(model.VariableOption(text="All", value="$__all"))
    )


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).datasource(_DATA_SOURCE).expr(expression)


def _properties(**values: object) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(id_val=name, value=value) for name, value in values.items()]

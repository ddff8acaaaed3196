// Turns a dashboard's JSON into the objects of @grafana/scenes, the library that Grafana's dashboards run on.
import * as scenes from '@grafana/scenes';

export function sceneOf(dashboard, { start, end }) {
  const rows = [];
  for (const panel of dashboard.panels) {
    const { x, y, w: width, h: height } = panel.gridPos;
    if (panel.type === 'row') {
      rows.push({ title: panel.title, y, children: [] });
    } else {
      rows.at(-1).children.push(new scenes.SceneGridItem({ x, y, width, height, body: panelOf(panel) }));
    }
  }
  const [from, to] = [start, end].map((seconds) => new Date(1000 * seconds).toISOString());
  return new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange({ from, to, timeZone: 'utc' }),
    $variables: new scenes.SceneVariableSet({ variables: dashboard.templating.list.map(variableOf) }),
    controls: [new scenes.VariableValueSelectors({})],
    body: new scenes.SceneGridLayout({ children: rows.map((row) => new scenes.SceneGridRow(row)) }),
  });
}

function panelOf({ type, title, description, options, fieldConfig, datasource, targets, transformations = [] }) {
  const queries = new scenes.SceneQueryRunner({ datasource, queries: targets, maxDataPointsFromWidth: true });
  const $data = new scenes.SceneDataTransformer({ $data: queries, transformations });
  return new scenes.VizPanel({ pluginId: type, title, description, options, fieldConfig, $data });
}

function variableOf({ type, name, label, query, current, ...more }) {
  const shared = { name, label, value: current?.value ?? '', text: current?.text ?? '' };
  if (type === 'datasource') {
    // Grafana offers the default data source only to a dashboard that was saved with exactly this choice.
    const defaultOptionEnabled = shared.value === 'default' && shared.text === 'default';
    return new scenes.DataSourceVariable({ ...shared, pluginId: query, defaultOptionEnabled });
  }
  const { datasource, refresh, sort, allValue, includeAll, multi: isMulti } = more;
  return new scenes.QueryVariable({ ...shared, query, datasource, refresh, sort, allValue, includeAll, isMulti });
}

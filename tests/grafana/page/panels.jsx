// Grafana's panel plugins are not on npm. These three hand a panel's data to the components of @grafana/ui.
import {
  applyNullInsertThreshold,
  cacheFieldDisplayNames,
  FieldType,
  getFieldDisplayValues,
  identityOverrideProcessor,
  PanelPlugin,
  standardFieldConfigEditorRegistry,
  thresholdsOverrideProcessor,
} from '@grafana/data';
import { BigValue, TimeSeries, useTheme2 } from '@grafana/ui';
import { TableNG } from '@grafana/ui/unstable';

const STANDARD_SETTINGS = ['unit', 'min', 'max', 'decimals', 'displayName', 'noValue', 'color', 'mappings', 'links'];

function setting(path, defaultValue, process = identityOverrideProcessor) {
  return { id: path, path, name: path, defaultValue, process, shouldApply: (field) => field.type !== FieldType.time };
}

standardFieldConfigEditorRegistry.setInit(() => [
  ...STANDARD_SETTINGS.map((path) => setting(path)),
  setting('thresholds', undefined, thresholdsOverrideProcessor),
]);

function plugin(id, component, customDefaults) {
  const made = new PanelPlugin(component).useFieldConfig({
    useCustomConfig: (builder) =>
      Object.entries(customDefaults).forEach(([path, value]) => builder.addCustomEditor(setting(path, value))),
  });
  made.meta = { id, name: id, info: { version: '' } };
  return made;
}

function Empty({ fieldConfig }) {
  const { colors, typography } = useTheme2();
  const style = { display: 'grid', placeItems: 'center', height: '100%', color: colors.text.secondary };
  return <div style={{ ...style, fontSize: typography.size.lg }}>{fieldConfig.defaults.noValue ?? 'No data'}</div>;
}

function Stat({ data, options, fieldConfig, replaceVariables, width, height }) {
  const theme = useTheme2();
  const { reduceOptions } = options;
  const values = getFieldDisplayValues({ data: data.series, reduceOptions, fieldConfig, replaceVariables, theme });
  if (values.length !== 1) {
    throw new Error(`a single figure has ${values.length} values`);
  }
  const value = { ...values[0].display, title: undefined };
  return <BigValue {...options} value={value} count={1} theme={theme} width={width} height={height} />;
}

function Graph({ data, options, fieldConfig, timeRange, timeZone, width, height }) {
  const frames = data.series.filter((frame) => frame.length).map((frame) => applyNullInsertThreshold({ frame }));
  if (!frames.length) {
    return <Empty fieldConfig={fieldConfig} />;
  }
  const shared = { frames, timeRange, timeZone, width, height, options };
  return <TimeSeries {...shared} legend={options.legend} structureRev={data.structureRev} />;
}

function Table({ data, options, fieldConfig, width, height }) {
  if (data.series.length > 1) {
    throw new Error(`a table has ${data.series.length} frames, and would show only one at a time`);
  }
  if (!data.series[0]?.length) {
    return <Empty fieldConfig={fieldConfig} />;
  }
  cacheFieldDisplayNames(data.series);
  // Without virtualization, the cells that need scrolling exist too, and can be measured.
  const shared = { width, height, fieldConfig, cellHeight: options.cellHeight, enableVirtualization: false };
  return <TableNG {...shared} data={data.series[0]} structureRev={data.structureRev} />;
}

export const PLUGINS = {
  stat: plugin('stat', Stat, {}),
  timeseries: plugin('timeseries', Graph, {
    drawStyle: 'line',
    lineWidth: 1,
    lineStyle: undefined,
    showPoints: 'auto',
    pointSize: 5,
    spanNulls: false,
    axisSoftMin: undefined,
    axisSoftMax: undefined,
  }),
  table: plugin('table', Table, {
    align: 'auto',
    cellOptions: { type: 'auto' },
    filterable: false,
    minWidth: 150,
    width: undefined,
    wrapHeaderText: false,
    wrapText: false,
  }),
};

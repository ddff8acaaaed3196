// The services that Grafana's packages expect from the application around them.
import { EventBusSrv, LoadingState, standardTransformers, standardTransformersRegistry } from '@grafana/data';
import { PrometheusDatasource } from '@grafana/prometheus';
import * as runtime from '@grafana/runtime';
import {
  getDataSourceInstanceSettings,
  initializeLoggersRegistry,
  reloadDataSourceInstanceSettings,
} from '@grafana/runtime/unstable';
import { sceneGraph } from '@grafana/scenes';
import { from, map } from 'rxjs';

import { PLUGINS } from './panels.jsx';
import { serverFor } from './server.js';

export const queriedDataSources = new Set();

export async function startServices({ prometheusUrl, scrapeSeconds, dataSources, defaultDataSource }) {
  initializeLoggersRegistry();
  runtime.setAppEvents(new EventBusSrv());
  runtime.setPluginImportUtils({ getPanelPluginFromCache: (id) => PLUGINS[id] });
  runtime.setRunRequest(runRequest);
  runtime.setTemplateSrv({
    getVariables: () => [],
    replace: (text, values, format) => text && sceneGraph.interpolate(window.__grafanaSceneContext, text, values, format),
  });
  standardTransformersRegistry.setInit(() =>
    [...new Set(Object.values(standardTransformers))].map((each) => ({
      id: each.id,
      name: each.name,
      transformation: async () => each,
    }))
  );

  const settings = Object.entries(dataSources).map(([name, type], index) => ({
    id: index + 1,
    uid: `uid-of-${name}`,
    name,
    type,
    access: 'proxy',
    isDefault: name === defaultDataSource,
    meta: { id: type, metrics: true },
    jsonData: { timeInterval: `${scrapeSeconds}s` },
  }));
  const frontendSettings = {
    datasources: Object.fromEntries(settings.map((each) => [each.name, each])),
    defaultDatasource: defaultDataSource,
  };
  runtime.setBackendSrv({ ...serverFor(prometheusUrl, scrapeSeconds), get: async () => frontendSettings });
  await reloadDataSourceInstanceSettings();
  // The packages look a data source up themselves, and come here to have its plugin loaded.
  runtime.setDataSourceSrv({
    getInstanceSettings: (uid) => settings.find((each) => each.uid === uid),
    get: async (reference, values) => {
      const found = await getDataSourceInstanceSettings(reference, values);
      const real = settings.find((each) => each.uid === (found.rawRef ?? found).uid);
      queriedDataSources.add(real.name);
      return new PrometheusDatasource(real);
    },
  });
}

function runRequest(dataSource, request, query = dataSource.query.bind(dataSource)) {
  return from(query(request)).pipe(
    map(({ data, errors }) => ({
      state: errors?.length ? LoadingState.Error : LoadingState.Done,
      series: data,
      errors,
      request,
      timeRange: request.range,
    }))
  );
}

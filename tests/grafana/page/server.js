// Our stand-in for Grafana's server, which is written in Go: it asks Prometheus, and answers with data frames.
import { dataFrameToJSON, toDataFrame } from '@grafana/data';
import { from } from 'rxjs';

export function serverFor(prometheusUrl, scrapeSeconds) {
  async function ask(path, parameters) {
    const response = await fetch(`${prometheusUrl}/${path}`, { method: 'POST', body: new URLSearchParams(parameters) });
    return response.json();
  }

  async function runQuery(query, start, end) {
    const step = Math.max(query.intervalMs / 1000, scrapeSeconds);
    const expression = query.expr
      .replaceAll('$__rate_interval', `${Math.max(step + scrapeSeconds, 4 * scrapeSeconds)}s`)
      .replaceAll('$__range', `${end - start}s`);
    // A stored history has no marks where a series ends. A short look back does the same.
    const common = { query: expression, lookback_delta: scrapeSeconds / 2 };
    const answer = await (query.instant
      ? ask('api/v1/query', { ...common, time: end })
      : ask('api/v1/query_range', { ...common, start, end, step }));
    if (answer.status !== 'success') {
      return { error: answer.error };
    }
    const frames = answer.data.result.map((series) => frameOf(series, query, step));
    // Grafana's server gives one frame without fields for a query that finds nothing.
    return { frames: (frames.length ? frames : [toDataFrame({ refId: query.refId, fields: [] })]).map(dataFrameToJSON) };
  }

  async function answer({ url, data, params }) {
    const resource = url.split('/resources/')[1];
    if (resource) {
      const response = await fetch(`${prometheusUrl}/${resource}?${new URLSearchParams(params ?? data)}`);
      return { status: response.status, data: await response.json() };
    }
    const results = {};
    for (const query of data.queries) {
      results[query.refId] = await runQuery(query, data.from / 1000, data.to / 1000);
    }
    return { status: 200, data: { results } };
  }

  return { fetch: (request) => from(answer(request)) };
}

function frameOf({ metric, value, values = [value] }, query, step) {
  const legend = query.legendFormat?.replace(/{{(\w+)}}/g, (_, label) => metric[label] ?? '');
  return toDataFrame({
    refId: query.refId,
    fields: [
      { name: 'Time', type: 'time', config: { interval: step * 1000 }, values: values.map(([time]) => time * 1000) },
      {
        name: metric.__name__ ?? 'Value',
        type: 'number',
        labels: metric,
        config: { displayNameFromDS: legend },
        values: values.map(([, text]) => Number(text)),
      },
    ],
  });
}

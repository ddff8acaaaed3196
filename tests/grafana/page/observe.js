// Reads from the page what each panel and variable has come to show.
import { FieldType, getFieldDisplayName, LoadingState } from '@grafana/data';
import { sceneGraph, VizPanel } from '@grafana/scenes';

const panelsOf = (scene) => sceneGraph.findAllObjects(scene, (each) => each instanceof VizPanel);
const dataOf = (panel) => sceneGraph.getData(panel).state.data;

export function hasLoaded(scene) {
  return panelsOf(scene).every((panel) => [LoadingState.Done, LoadingState.Error].includes(dataOf(panel)?.state));
}

export function observePanels(scene) {
  return Object.fromEntries(panelsOf(scene).map((panel) => [panel.state.title, observePanel(panel)]));
}

export function observeVariables(scene) {
  const { variables } = scene.state.$variables.state;
  return Object.fromEntries(variables.map(({ state }) => [state.name, state.options.map((option) => option.label)]));
}

function observePanel(panel) {
  const element = document.querySelector(`[data-viz-panel-key="${panel.state.key}"]`);
  const content = element.querySelector('[data-testid="data-testid panel content"]');
  const { series, errors = [] } = panel.applyFieldConfig(dataOf(panel));
  const measured = series.flatMap((frame) =>
    frame.fields
      .filter((field) => field.type === FieldType.number && field.values.some(Number.isFinite))
      .map((field) => getFieldDisplayName(field, frame, series))
  );
  return {
    errors: errors.map((error) => error.message),
    measured,
    text: content.innerText.trim(),
    has_plot: content.querySelector('canvas') !== null,
    cut_off: [...element.querySelectorAll('*')].filter(isCutOff).map((each) => each.innerText),
  };
}

// Whether an element hides some of its text. A table may scroll downwards, since it can have any number of rows.
function isCutOff(element) {
  const { overflowX, overflowY } = getComputedStyle(element);
  // What sticks out on the left, as text that is aligned to the right does, is not part of the width to scroll.
  const contents = document.createRange();
  contents.selectNodeContents(element);
  const beyondLeft = element.getBoundingClientRect().left - contents.getBoundingClientRect().left;
  const tooWide = overflowX !== 'visible' && Math.max(element.scrollWidth - element.clientWidth, beyondLeft) > 1;
  const tooTall = overflowY === 'auto' && element.role !== 'grid' && element.scrollHeight > element.clientHeight + 1;
  return Boolean(element.innerText?.trim()) && element.clientWidth > 1 && (tooWide || tooTall);
}

// The page's entry point. The tests call window.draw once, and it answers with what the dashboard shows.
import { createTheme, ThemeContext } from '@grafana/data';
import { initPluginTranslations } from '@grafana/i18n';
import { config } from '@grafana/runtime';
import { GlobalStyles, PortalContainer } from '@grafana/ui';
import { createRoot } from 'react-dom/client';

import { hasLoaded, observePanels, observeVariables } from './observe.js';
import { sceneOf } from './scene.js';
import { queriedDataSources, startServices } from './services.js';

const PATIENCE_MS = 120_000;
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

window.draw = async ({ dashboard, period, grafana }) => {
  await initPluginTranslations('kvgauge');
  await startServices(grafana);
  config.theme2 = createTheme({ colors: { mode: 'dark' } });
  const scene = sceneOf(dashboard, period);
  createRoot(document.getElementById('dashboard')).render(
    <ThemeContext.Provider value={config.theme2}>
      <GlobalStyles />
      <h3>{dashboard.title}</h3>
      <scene.Component model={scene} />
      <PortalContainer />
    </ThemeContext.Provider>
  );

  // A graph is drawn only once its legend has been measured, so the page is done when it has stopped changing.
  const deadline = Date.now() + PATIENCE_MS;
  for (let before; !hasLoaded(scene) || document.fonts.status !== 'loaded' || before !== document.body.innerHTML; await pause(500)) {
    if (Date.now() > deadline) {
      throw new Error(`${dashboard.title} is still loading`);
    }
    before = hasLoaded(scene) && document.body.innerHTML;
  }
  return { panels: observePanels(scene), variables: observeVariables(scene), data_sources: [...queriedDataSources] };
};

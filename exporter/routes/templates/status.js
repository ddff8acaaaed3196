// Swaps in a fresh copy of the page. While kvgauge does not answer, the old figures are hidden: they would look current.
async function refresh() {
  const main = document.querySelector("main");
  let fresh = null;
  try {
    const response = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(15000) });
    fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  } catch {
    // Shown below.
  }
  document.getElementById("offline").hidden = fresh !== null;
  if (fresh === null) {
    main.hidden = true;
  } else if (main.hidden || getSelection().isCollapsed) {
    main.replaceWith(fresh);
  }
}

(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 2000));
    if (!document.hidden) await refresh();
  }
})();

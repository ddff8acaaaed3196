
// Keeping the page current, saying so at once when it is not, and answering the reader.
const REFRESH_MS = 2000, STALE_MS = 4000, GIVE_UP_MS = 10000;
const connection = { updatedAt: 0, failure: null, asked: 0, shown: 0, timer: null };

function isStale() {
  return connection.failure !== null || Date.now() - connection.updatedAt > STALE_MS;
}

function draw() {
  const age = (Date.now() - connection.updatedAt) / 1000, notice = document.getElementById("offline");
  setText(document.getElementById("updated"), isStale() ? `last updated ${formatAge(age)} ago` : "live");
  setText(notice.firstChild, connection.failure ?? "kvgauge is not answering.");
  notice.hidden = !isStale();
  document.body.classList.toggle("stale", isStale());
  if (!document.hidden) document.title = isStale() ? "not current · kvgauge" : table.data.title;
  drawTable(isStale() ? age : 0);
}

function show(data) {
  setTableData(data);
  Object.assign(connection, { updatedAt: Date.now(), failure: null });
  setHtml(document.getElementById("summary"), data.summary);
  draw();
}

async function fetchData() {
  // The page's own address may hold a password, which fetch refuses.
  const url = `${location.origin}${location.pathname}?refresh${table.opened ? `&open=${table.opened}` : ""}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(GIVE_UP_MS) }).catch(() => null);
  if (!response) throw new Error("kvgauge is not answering.");
  if (!response.ok) throw new Error(`The answer was HTTP ${response.status}, from kvgauge or a proxy in front of it.`);
  const data = await response.json().catch(() => null);
  if (!Array.isArray(data?.rows)) throw new Error("Something other than kvgauge answered, such as a login page.");
  return data;
}

async function refresh() {
  clearTimeout(connection.timer);
  if (document.hidden) { // A hidden tab is not refreshed, so its title must claim nothing.
    document.title = "paused · kvgauge";
    return;
  }
  const number = ++connection.asked;
  const outcome = await fetchData().catch((error) => error);
  if (number < connection.shown) return; // A later request has overtaken this one.
  connection.shown = number;
  if (outcome instanceof Error) connection.failure = outcome.message;
  else show(outcome);
  if (number === connection.asked) connection.timer = setTimeout(refresh, REFRESH_MS);
}

// Browsers offer the clipboard only over HTTPS and on localhost. Elsewhere, the older way copies the selection.
async function copy(button) {
  const code = button.parentNode.querySelector("code");
  getSelection().selectAllChildren(code);
  const hasCopied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  setText(button, hasCopied || document.execCommand("copy") ? "Copied" : "Press Ctrl-C");
  setTimeout(() => setText(button, "Copy"), 2000);
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest("thead th"), row = target.closest("tr.row");
  if (target.matches(".copy")) {
    copy(target);
  } else if (heading) {
    sortBy(heading);
    draw();
  } else if (row && (target.matches(".toggle") || getSelection().isCollapsed || !row.contains(getSelection().anchorNode))) {
    toggle(row.dataset.key);
    draw();
    refresh();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== filter) {
    event.preventDefault();
    filter.focus();
  }
});
filter.addEventListener("input", draw);
document.addEventListener("visibilitychange", refresh);
setInterval(() => !document.hidden && isStale() && draw(), 500);

show(start.refresh);
connection.timer = setTimeout(refresh, REFRESH_MS);

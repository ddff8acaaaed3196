
// The table of sources: its rows, their order, the filter, and which of them are open.
const table = { data: null, elements: new Map(), column: 1, isReversed: false, opened: null };
const filter = document.getElementById("filter");
const headings = [...document.querySelectorAll("thead th")];
const byName = new Intl.Collator("en", { numeric: true }).compare;

function readRow([key, name, model, ranks, state, note, age, cells, usageGraph, hitGraph]) {
  const about = [ranks > 1 ? `${ranks} ranks` : "", table.data.models[model]].filter(Boolean).join(" · ");
  return { key, name, about, state, note, age, cells, graphs: [usageGraph, hitGraph] };
}

// A cell holds a figure, or the reason that there is none.
function figureOf(cell) {
  return cell && /\d/.test(cell) ? parseFloat(cell.replace(/[^\d.]/g, "")) : null;
}

// The first click on a column puts its worst values first. Rows without a value always come last.
function sorted(rows) {
  const { column } = table, sign = table.isReversed ? -1 : 1;
  const badness = (row) => {
    if (column === 1) return -start.states.indexOf(row.state);
    const figure = column === headings.length - 1 ? row.age : figureOf(row.cells[column - 2]);
    return figure !== null && headings[column].textContent.startsWith("Hits") ? -figure : figure;
  };
  return rows.sort((one, other) => {
    if (column === 0) return sign * byName(one.name, other.name);
    const [a, b] = [badness(one), badness(other)];
    return (a === null) - (b === null) || sign * (b - a);
  });
}

function matches(row) {
  const text = [row.name, row.about, row.state, row.note].join(" ").toLowerCase();
  return filter.value.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

function formatAge(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

function elementFor(template, key, used) {
  const name = `${template} ${key}`;
  used.set(name, table.elements.get(name) ?? document.getElementById(template).content.firstChild.cloneNode(true));
  return used.get(name);
}

function isOpen(key) {
  return table.opened?.includes(key) ?? false;
}

// While the page is stale, ages go on growing, and each state is put in the past.
function drawRow(row, isRank, used, staleFor) {
  const element = elementFor("row", row.key, used), part = (selector) => element.querySelector(selector);
  element.classList.toggle("rank", isRank);
  setAttribute(element, "data-key", row.key);
  setAttribute(part(".toggle"), "aria-label", row.name);
  setAttribute(part(".toggle"), "aria-expanded", String(isOpen(row.key)));
  setText(part(".name"), row.name);
  setText(part(".model"), row.about);
  setAttribute(part(".model"), "title", row.about);
  setAttribute(part(".state"), "data-state", row.state);
  setText(part(".state"), staleFor ? `was: ${row.state}` : row.state);
  setText(part(".note"), row.note);
  setText(part(".age"), row.age === null ? "never" : formatAge(row.age + staleFor));
  element.querySelectorAll(".cell").forEach((cell, place) => {
    setText(cell, row.cells[place] ?? "–");
    cell.classList.toggle("quiet", figureOf(row.cells[place]) === null);
  });
  element.querySelectorAll("svg").forEach((svg, place) => drawGraph(svg, row.graphs[place]));
  if (!isOpen(row.key)) return;
  for (const rank of sorted((table.data.ranks[row.key] ?? []).map(readRow))) drawRow(rank, true, used, staleFor);
  if (row.key in table.data.details) setHtml(elementFor("detail", row.key, used).firstChild, table.data.details[row.key]);
}

function drawTable(staleFor) {
  const all = table.data.rows.map(readRow), rows = sorted(all.filter(matches)), used = new Map();
  for (const row of rows) drawRow(row, false, used, staleFor);
  table.elements = used;
  arrange(document.querySelector("tbody"), [...used.values()]);
  document.getElementById("sources").hidden = !all.length;
  setText(document.getElementById("shown"), rows.length < all.length ? `${rows.length} of ${all.length} sources` : "");
  headings.forEach((heading, column) => {
    const startsHigh = column > 1 && !heading.textContent.startsWith("Hits");
    const order = startsHigh === table.isReversed ? "ascending" : "descending";
    setAttribute(heading, "aria-sort", column === table.column ? order : null);
  });
}

function sortBy(heading) {
  const column = headings.indexOf(heading);
  table.isReversed = column === table.column && !table.isReversed;
  table.column = column;
}

function toggle(key) {
  const opened = table.opened ?? [];
  table.opened = opened.includes(key) ? opened.filter((each) => each !== key) : [...opened, key];
  if (table.opened.length > start.most) { // The oldest detail closes, and not the source whose ranks are being read.
    table.opened.splice(Math.max(table.opened.findIndex((each) => each !== key && !(each in table.data.ranks)), 0), 1);
  }
}

// The sidecar opens a lone source. It then stays open, as if the reader had opened it.
function setTableData(data) {
  const opened = Object.keys({ ...data.ranks, ...data.details });
  table.data = data;
  if (opened.length) table.opened ??= opened;
}

// Changing the page in place. Nodes that stay keep the reader's selection, focus and scroll position.
"use strict";

const start = JSON.parse(document.getElementById("start").textContent);

// Replaces only the characters that differ, so that a selection over the rest stays.
function setData(node, text) {
  const old = node.data;
  if (old === text) return;
  let head = 0, tail = 0;
  const most = Math.min(old.length, text.length);
  while (head < most && old[head] === text[head]) head++;
  while (tail < most - head && old[old.length - 1 - tail] === text[text.length - 1 - tail]) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

function setText(element, text) {
  setData(element.firstChild ?? element.appendChild(new Text()), text);
}

function setAttribute(element, name, value) {
  if (value === null) element.removeAttribute(name);
  else if (element.getAttribute(name) !== value) element.setAttribute(name, value);
}

function morph(old, fresh) {
  const children = [...fresh.childNodes];
  children.forEach((child, place) => {
    const mine = old.childNodes[place];
    if (!mine) old.append(child);
    else if (mine.nodeName !== child.nodeName) mine.replaceWith(child);
    else if (mine.nodeType !== Node.ELEMENT_NODE) setData(mine, child.data);
    else if (mine.nodeName === "svg") drawGraph(mine, child.dataset.points);
    else if (mine.nodeName !== "BUTTON") { // A button may be saying that it has copied.
      for (const name of new Set([...mine.getAttributeNames(), ...child.getAttributeNames()])) {
        if (name !== "open") setAttribute(mine, name, child.getAttribute(name));
      }
      morph(mine, child);
    }
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

// The sidecar has escaped every name in this HTML.
function setHtml(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  morph(element, template.content);
  for (const svg of element.querySelectorAll("svg")) drawGraph(svg, svg.dataset.points);
}

// Puts the children in this order. Moving a node would take its focus and selection, so others move around those.
function arrange(parent, wanted) {
  const { anchorNode, focusNode } = getSelection();
  const held = [document.activeElement, anchorNode, focusNode];
  const kept = new Set(wanted);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of wanted) {
    if (child.parentNode === parent && held.some((node) => child.contains(node))) {
      while (next !== child) {
        next = next.nextElementSibling;
        next.previousElementSibling.remove();
      }
    }
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

// A point is a letter, from A for 0 to z for the top, and the last is now. A space is a gap, and nothing is drawn there.
function drawGraph(svg, points) {
  if (svg.firstChild && svg.dataset.points === points) return;
  const levels = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz", bottom = levels.length;
  let line = "", area = "";
  for (const run of points.matchAll(/\S+/g)) {
    const left = start.points - points.length + run.index;
    const heights = [...run[0]].map((letter) => bottom - levels.indexOf(letter));
    const steps = heights.map((y) => `V${y}h1`).join("");
    line += `M${left} ${heights[0]}${steps}`;
    area += `M${left} ${bottom}${steps}V${bottom}z`;
  }
  svg.dataset.points = points;
  svg.setAttribute("viewBox", `0 -1 ${start.points} ${bottom + 3}`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.innerHTML = `<path class="area" d="${area}"/><path class="line" d="${line}"/>`;
}

// Draws the data that page.py embeds. Strings from the data only ever become text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const lastFrame = data.frames.length - 1;
const ranks = [...Array(data.size).keys()];
const chunks = [...Array(data.chunks).keys()];

const NODE_RADIUS = 16;
const PLAY_MILLISECONDS = 1000;
const MOST_RANKS_LABELLED = 8; // beyond this, a stripe is too narrow for its rank's number

const find = (selector) => document.querySelector(selector);

function add(parent, tag, attributes = {}, text = "") {
  const child =
    tag === "svg" || parent instanceof SVGElement
      ? document.createElementNS("http://www.w3.org/2000/svg", tag)
      : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

// Neighbours differ in lightness as well as in hue, so they stay apart without colour vision.
function colour(rank) {
  const hue = 25 + (330 * rank) / Math.max(data.size, 4);
  return `oklch(${rank % 2 ? 0.84 : 0.72} 0.14 ${hue})`;
}

// ---- The ring or the trees ----

// The path between two ranks, from rim to rim. `bend` bows it to one side.
function route(panel, source, dest, bend) {
  const [x0, y0] = panel.places[source];
  const [x1, y1] = panel.places[dest];
  const gap = NODE_RADIUS + 3;
  if (panel.ring) {
    const centre = panel.width / 2;
    const at = (rank, offset) => {
      const angle = (2 * Math.PI * rank) / data.size + offset / panel.ring;
      return `${centre + panel.ring * Math.sin(angle)} ${centre - panel.ring * Math.cos(angle)}`;
    };
    return `M ${at(source, gap)} A ${panel.ring} ${panel.ring} 0 0 1 ${at(dest, -gap)}`;
  }
  const length = Math.hypot(x1 - x0, y1 - y0);
  const cx = (x0 + x1) / 2 + (bend * (y1 - y0)) / length;
  const cy = (y0 + y1) / 2 - (bend * (x1 - x0)) / length;
  const rim = (x, y) => {
    const share = gap / Math.hypot(cx - x, cy - y);
    return `${x + (cx - x) * share} ${y + (cy - y) * share}`;
  };
  return `M ${rim(x0, y0)} Q ${cx} ${cy} ${rim(x1, y1)}`;
}

function buildPanel(panel) {
  const figure = add(find("#panels"), "figure");
  add(figure, "figcaption", {}, panel.title);
  const svg = add(figure, "svg", {
    viewBox: `0 0 ${panel.width} ${panel.height}`,
    width: panel.chunk === null ? Math.min(1.15 * panel.width, 900) : panel.width,
    role: "img",
    "aria-label": `${panel.title}. The list under "Who sends what" has its arrows in words.`,
  });
  if (panel.ring) {
    add(svg, "circle", { class: "link", cx: panel.width / 2, cy: panel.width / 2, r: panel.ring });
  } else {
    for (const [a, b] of panel.links) add(svg, "path", { class: "link", d: route(panel, a, b, 0) });
  }
  const arrows = add(svg, "g");
  panel.places.forEach(([x, y], rank) => {
    const node = add(svg, "g", { class: "node", transform: `translate(${x} ${y})` });
    add(node, "circle", { r: NODE_RADIUS, fill: colour(rank) });
    add(node, "text", {}, rank);
  });
  return { panel, arrows, labels: add(svg, "g") };
}

function drawArrows({ panel, arrows, labels }, transfers) {
  arrows.replaceChildren();
  labels.replaceChildren();
  const shown = transfers.filter((each) => panel.chunk === null || each.chunks.includes(panel.chunk));
  for (const { source, dest, reduce, name } of shown) {
    const kind = reduce ? "reduce" : "copy";
    const twoWay = shown.some((other) => other.source === dest && other.dest === source);
    const d = route(panel, source, dest, twoWay ? 30 : 0);
    const arrow = add(arrows, "g", { class: `arrow ${kind}` });
    const shaft = add(arrow, "path", { class: "shaft", d });

    const length = shaft.getTotalLength();
    const tip = shaft.getPointAtLength(length);
    const before = shaft.getPointAtLength(length - 6);
    const degrees = (Math.atan2(tip.y - before.y, tip.x - before.x) * 180) / Math.PI;
    const transform = `translate(${tip.x} ${tip.y}) rotate(${degrees})`;
    add(arrow, "path", { class: "head", d: "M 2 0 L -9 -5.5 L -9 5.5 Z", transform });

    // Chords cross near the middle of a circle, so there the label stays close to its sender.
    const chord = !panel.ring && panel.chunk === null;
    const distance = chord ? Math.min(0.4 * length, 30) : 0.5 * length - 5;
    const text = panel.chunk ?? name.replace(/^\S+ /, "").replaceAll(" ", "");
    const width = 11 + 7.5 * String(text).length;
    const label = add(labels, "g", { class: `label ${kind}` });
    label.style.offset = `path("${d}") ${(100 * distance) / length}% 0deg`;
    add(label, "rect", { x: -width / 2, y: -9, width, height: 18, rx: 5 });
    add(label, "text", {}, text);
  }
}

// ---- The buffers ----

function buildBuffers() {
  const table = find("#buffers");
  const narrowest = data.reducing ? Math.max(24, 0.85 * data.size) : 24;
  table.style.minWidth = `${50 + data.chunks * (narrowest + 7)}px`;
  table.style.setProperty("--row", `${Math.max(22, Math.min(56, 340 / data.size))}px`);
  const head = add(add(table, "thead"), "tr");
  add(head, "th", { scope: "col" }, "rank");
  for (const chunk of chunks) {
    add(head, "th", { scope: "col" }, data.chunks <= 8 ? `chunk ${chunk}` : `c${chunk}`);
  }
  const body = add(table, "tbody");
  find("#cell-note").textContent = data.reducing
    ? "A chunk has a stripe in the colour of each rank whose contribution it holds."
    : "A chunk has the colour of the rank that its data came from.";
  return ranks.map((rank) => {
    const row = add(body, "tr");
    add(add(row, "th", { scope: "row" }), "span", {}, rank).style.background = colour(rank);
    return chunks.map(() => add(row, "td"));
  });
}

// `counts` has a digit for each rank: 0 absent, 1 present, 2 counted more than once.
function paint(cell, counts) {
  if (cell.dataset.counts === counts) return;
  cell.dataset.counts = counts;
  const present = ranks.filter((rank) => counts[rank] !== "0");
  const slots = data.reducing ? ranks : present;
  const stripes = slots.map((rank, slot) => {
    const fill = ["transparent", colour(rank), "var(--ink)"][counts[rank]];
    return `${fill} ${(100 * slot) / slots.length}% ${(100 * (slot + 1)) / slots.length}%`;
  });
  cell.style.backgroundImage = slots.length ? `linear-gradient(to right, ${stripes})` : "none";

  const names = present.map((rank) => (counts[rank] === "2" ? `${rank} (twice)` : rank));
  cell.title = names.length ? `from rank${names.length > 1 ? "s" : ""} ${names.join(", ")}` : "empty";
  cell.setAttribute("aria-label", cell.title);
  cell.replaceChildren();
  if (slots.length <= MOST_RANKS_LABELLED) {
    const numbers = add(cell, "div", { "aria-hidden": "true" });
    for (const rank of slots) {
      add(numbers, "span", { "data-count": counts[rank] }, ["", rank, "!"][counts[rank]]);
    }
  }
}

function drawBuffers(cells, index) {
  const latest = new Map();
  data.frames.slice(0, index + 1).forEach((frame, when) => {
    for (const [rank, chunk, counts, done] of frame.changes) {
      latest.set(cells[rank][chunk], { counts, done, when });
    }
  });
  for (const [cell, { counts, done, when }] of latest) {
    paint(cell, counts);
    cell.classList.toggle("fresh", index > 0 && when === index);
    cell.classList.toggle("done", done);
    cell.classList.toggle("wrong", counts.includes("2"));
  }
}

function listTransfers(transfers) {
  const list = find("#transfers");
  list.replaceChildren();
  for (const { source, dest, reduce, name } of transfers) {
    const item = add(list, "li", {}, `Rank ${source} sends ${name} to rank ${dest}: `);
    add(item, "b", { class: reduce ? "reduce" : "copy" }, reduce ? "reduce" : "copy");
  }
  if (!transfers.length) add(list, "li", {}, "Nothing is on its way.");
}

// ---- Problems, cost and model ----

function buildProblems(problems) {
  find("#problems").hidden = false;
  for (const problem of problems) add(find("#problems ul"), "li", {}, problem);
}

function buildCosts(costs) {
  find("#costs").hidden = false;
  for (const [name, value, meaning] of costs) {
    const group = add(find("#costs dl"), "div");
    add(group, "dt", {}, name);
    for (const text of [value, meaning]) add(group, "dd", {}, text.replace(" x ", " × "));
  }
}

function buildModel(model) {
  find("#model").hidden = false;
  find("#assumptions").textContent = model.assumptions.replaceAll("`", "");
  find("#protocols").textContent = model.protocols;

  const [left, right, top, bottom] = [52, 690, 34, 270];
  const x = (column) => left + ((right - left) * (column + 0.5)) / model.sizes.length;
  const y = (bandwidth) => bottom - ((bottom - top) * bandwidth) / model.ceiling;
  const chart = find("#chart");
  chart.setAttribute("viewBox", "0 0 700 312");
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    const level = share * model.ceiling;
    add(chart, "line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) });
    add(chart, "text", { x: left - 18, y: y(level) }, Number(level.toPrecision(3)));
  }
  model.sizes.forEach((name, column) => {
    if (column % 4 === 1) add(chart, "text", { x: x(column), y: bottom + 13 }, name);
  });
  const caption = "buffer size; the shading names the fastest choice";
  add(chart, "text", { x: (left + right) / 2, y: bottom + 33 }, caption);
  const upright = `translate(8 ${(top + bottom) / 2}) rotate(-90)`;
  add(chart, "text", { transform: upright }, "bus bandwidth, GB/s");

  for (const { algorithm, protocol, latency, bandwidth, curve, wins } of model.choices) {
    const style = `--tint: var(--${protocol})`;
    for (const { first, last } of wins) {
      const width = x(last + 0.5) - x(first - 0.5) - 1;
      const band = { x: x(first - 0.5), y: 0, width, height: bottom };
      add(chart, "rect", { class: `band ${algorithm}`, style, ...band });
      if (last === first) continue; // too narrow for a name; the table has it
      add(chart, "text", { class: "winner", x: x((first + last) / 2), y: 10 }, algorithm);
      add(chart, "text", { class: "winner", x: x((first + last) / 2), y: 23 }, protocol);
    }
    const points = curve.map((value, column) => `${x(column)},${y(value)}`).join(" ");
    add(chart, "polyline", { class: `curve ${algorithm}`, style, points });

    const row = add(find("#choices tbody"), "tr");
    const name = add(row, "td", { style: "white-space: nowrap" });
    add(name, "span", { class: `key ${algorithm}`, style });
    name.append(`${algorithm} ${protocol}`);
    const sizes = wins.map((run) => run.name).join(", ") || "never";
    for (const text of [latency, bandwidth, sizes]) add(row, "td", {}, text);
  }
}

// ---- Stepping ----

const drawings = data.panels.map(buildPanel);
const cells = buildBuffers();
let current = 0;
let timer = null;

function show(index) {
  current = Math.max(0, Math.min(lastFrame, index));
  const frame = data.frames[current];
  for (const drawing of drawings) drawArrows(drawing, frame.transfers);
  drawBuffers(cells, current);
  listTransfers(frame.transfers);
  find("#status").textContent = `${frame.title} (${current} of ${lastFrame} done)`;
  find("#slider").value = current;
  find("#slider").setAttribute("aria-valuetext", frame.title);
  // A button that was really disabled would lose the keyboard's focus.
  for (const id of ["#first", "#back"]) find(id).setAttribute("aria-disabled", current === 0);
  for (const id of ["#next", "#last"]) find(id).setAttribute("aria-disabled", current === lastFrame);
}

function pause() {
  clearInterval(timer);
  timer = null;
  find("#play").textContent = "Play";
}

function advance() {
  show(current + 1);
  if (current === lastFrame) pause();
}

function playOrPause() {
  if (timer !== null) return pause();
  timer = setInterval(advance, PLAY_MILLISECONDS);
  find("#play").textContent = "Pause";
  if (current === lastFrame && lastFrame > 0) show(0);
  else advance();
}

function go(index) {
  pause();
  show(index);
}

const commands = [
  ["#first", "Home", () => go(0)],
  ["#back", "ArrowLeft", () => go(current - 1)],
  ["#play", " ", playOrPause],
  ["#next", "ArrowRight", () => go(current + 1)],
  ["#last", "End", () => go(lastFrame)],
];
for (const [button, , command] of commands) find(button).addEventListener("click", command);
find("#slider").addEventListener("input", (event) => go(Number(event.target.value)));
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  // Leave alone the browser's shortcuts, Space on a button, and arrows in a table that scrolls.
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (key === " " && target.matches("button")) return;
  if (target.matches(".scroll") && target.scrollWidth > target.clientWidth) return;
  const command = commands.find((each) => each[1] === key);
  if (!command) return;
  event.preventDefault();
  command[2]();
});

find("#idea").textContent = data.idea;
find("#slider").max = lastFrame;
find("#stage").classList.toggle("trees", data.panels.length > 1);
find("#stage").classList.toggle("chords", data.panels.length === 1 && !data.panels[0].ring);
find("#stage").classList.toggle("crowded", data.size > 20);
if (data.problems.length) buildProblems(data.problems);
if (data.costs) buildCosts(data.costs);
if (data.model) buildModel(data.model);
show(0);

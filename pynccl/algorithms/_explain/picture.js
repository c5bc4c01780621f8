// Draws the ranks where layout.py has placed them, and the arrows of a step.

const RANK_RADIUS = 16;
const RIM = RANK_RADIUS + 3; // where an arrow starts and ends
const LONGEST_LABEL = 4; // characters; a longer list of chunks is shown as their number

const nodeOf = (rank) => Math.floor((rank * steps.nodes) / steps.size);

// Along the circle, or at another radius beside it.
function arc(panel, source, dest, radius = panel.radius) {
  const centre = panel.width / 2;
  const at = (rank, offset) => {
    const angle = (2 * Math.PI * rank) / steps.size + offset / panel.radius;
    return `${centre + radius * Math.sin(angle)} ${centre - radius * Math.cos(angle)}`;
  };
  return `M ${at(source, RIM)} A ${radius} ${radius} 0 0 1 ${at(dest, -RIM)}`;
}

// From rim to rim, leaving towards one control point and arriving from another.
function curve(from, first, second, to) {
  const rim = ([x, y], [cx, cy]) => {
    const share = RIM / Math.hypot(cx - x, cy - y);
    return [x + (cx - x) * share, y + (cy - y) * share];
  };
  return `M ${rim(from, first)} C ${first} ${second} ${rim(to, second)}`;
}

// `bend` bows the line to one side. It has turned that far after `lead` of its length.
function bowed(panel, source, dest, bend, lead = Infinity) {
  const [from, to] = [panel.places[source], panel.places[dest]];
  const length = Math.hypot(to[0] - from[0], to[1] - from[1]);
  const [dx, dy] = [(to[0] - from[0]) / length, (to[1] - from[1]) / length];
  const control = (along) => [from[0] + along * dx + bend * dy, from[1] + along * dy - bend * dx];
  const reach = Math.min(lead, 0.42 * length);
  return curve(from, control(reach), control(length - reach), to);
}

// Among rows and columns of ranks, an arrow goes round the ranks that it would pass through.
function gridRoute(panel, source, dest, bend) {
  const perNode = steps.size / steps.nodes;
  const nodesApart = Math.abs(nodeOf(dest) - nodeOf(source));
  const placesApart = Math.abs((dest % perNode) - (source % perNode));
  if (Math.max(nodesApart, placesApart) === 1) return bowed(panel, source, dest, bend);
  if (!nodesApart || !placesApart) return bowed(panel, source, dest, 42, 30);
  const [[x0, y0], [x1, y1]] = [panel.places[source], panel.places[dest]];
  const [dx, dy] = panel.upright ? [50 * Math.sign(x1 - x0), 0] : [0, 50 * Math.sign(y1 - y0)];
  return curve([x0, y0], [x0 + dx, y0 + dy], [x1 - dx, y1 - dy], [x1, y1]);
}

function route(panel, source, dest, twoWay) {
  if (panel.shape === "ring") return arc(panel, source, dest);
  return (panel.shape === "nodes" ? gridRoute : bowed)(panel, source, dest, twoWay ? 20 : 0);
}

// Returns each node's link to the network, with the text that tells its load.
function buildNodes(svg, panel) {
  const box = ([x, y, width, height], kind) => {
    add(svg, "rect", { class: kind, x, y, width, height, rx: 10 });
    return [x + width / 2, y + height / 2];
  };
  const transform = `translate(${box(panel.network, "network")}) rotate(${panel.upright ? 0 : -90})`;
  add(svg, "text", { transform }, "network");
  return panel.nodes.map(({ box: rectangle, link: [x1, y1, x2, y2] }, node) => {
    box(rectangle, "machine");
    const line = add(svg, "line", { class: "uplink", x1, y1, x2, y2 });
    const middle = `translate(${(x1 + x2) / 2} ${(y1 + y2) / 2}) rotate(${panel.upright ? -90 : 0})`;
    add(svg, "text", { transform: middle, y: -14 }, `node ${node}`);
    return { line, load: add(svg, "text", { class: "load", transform: middle, y: 15 }) };
  });
}

function buildPanel(panel) {
  const figure = add(find("#panels"), "figure");
  add(figure, "figcaption", {}, panel.title);
  const svg = add(figure, "svg", {
    viewBox: `0 0 ${panel.width} ${panel.height}`,
    style: `max-height: ${1.3 * panel.height}px; max-width: ${1.3 * panel.width}px`,
    role: "img",
    "aria-label": `${panel.title}. The list under "Who sends what" has its arrows in words.`,
  });
  const uplinks = panel.shape === "nodes" ? buildNodes(svg, panel) : [];
  if (panel.shape === "ring") {
    add(svg, "circle", { class: "link", cx: panel.width / 2, cy: panel.width / 2, r: panel.radius });
  }
  for (const [a, b] of panel.links) add(svg, "path", { class: "link", d: bowed(panel, a, b, 0) });
  const arrows = add(svg, "g");
  panel.places.forEach(([x, y], rank) => {
    const node = add(svg, "g", { class: "node", transform: `translate(${x} ${y})` });
    add(node, "circle", { r: RANK_RADIUS, fill: colour(rank) });
    add(node, "text", {}, rank);
  });
  return { panel, uplinks, arrows, labels: add(svg, "g") };
}

function nameChunks(chunks) {
  const [first, last] = [chunks[0], chunks.at(-1)];
  const text = chunks.length > 1 && last - first === chunks.length - 1 ? `${first}-${last}` : `${chunks}`;
  return text.length > LONGEST_LABEL && chunks.length > 1 ? `×${chunks.length}` : text;
}

function drawPanel({ panel, uplinks, arrows, labels }, frame) {
  arrows.replaceChildren();
  labels.replaceChildren();
  uplinks.forEach(({ line, load }, node) => {
    const chunks = frame.leaving[node];
    line.classList.toggle("busy", chunks > 0);
    load.textContent = chunks ? `${chunks} chunk${chunks > 1 ? "s" : ""}` : "";
  });

  const belongs = (chunk) => panel.shape !== "tree" || panel.chunks.includes(chunk);
  const shown = frame.transfers.filter((each) => each.chunks.some(belongs));
  for (const { source, dest, reduce, chunks } of shown) {
    const kind = reduce ? "reduce" : "copy";
    const twoWay = shown.some((other) => other.source === dest && other.dest === source);
    const d = route(panel, source, dest, twoWay);
    const arrow = add(arrows, "g", { class: `arrow ${kind}` });
    const shaft = add(arrow, "path", { class: "shaft", d });

    const length = shaft.getTotalLength();
    const tip = shaft.getPointAtLength(length);
    const before = shaft.getPointAtLength(length - 6);
    const degrees = (Math.atan2(tip.y - before.y, tip.x - before.x) * 180) / Math.PI;
    const transform = `translate(${tip.x} ${tip.y}) rotate(${degrees})`;
    add(arrow, "path", { class: "head", d: "M 2 0 L -9 -5.5 L -9 5.5 Z", transform });

    // Long arrows cross each other, so their labels stay close to the sender.
    const long = panel.shape === "chords" || panel.shape === "nodes";
    const distance = long ? Math.min(0.4 * length, 30 + 0.1 * length) : 0.5 * length - 5;
    const beside = panel.shape === "ring" && panel.packed;
    const track = beside ? arc(panel, source, dest, panel.radius - 30) : d;
    const text = nameChunks(chunks.filter(belongs));
    const width = 8 + 7.5 * text.length;
    const label = add(labels, "g", { class: `label ${kind}` });
    label.style.offset = `path("${track}") ${beside ? 50 : (100 * distance) / length}% 0deg`;
    add(label, "rect", { x: -width / 2, y: -9, width, height: 18, rx: 5 });
    add(label, "text", {}, text);
  }
}

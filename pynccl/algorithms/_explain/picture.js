// Draws the ranks where layout.js has placed them, and the arrows of a step with their labels.

const LABEL_HEIGHT = 15;

// Returns each node's link to the network, with the text that tells its load.
function buildNodes(svg, layout) {
  const box = ([x, y, width, height], kind) => {
    add(svg, "rect", { class: kind, x, y, width, height, rx: 10 });
    return [x + width / 2, y + height / 2];
  };
  const transform = `translate(${box(layout.network, "network")}) rotate(${layout.upright ? 0 : -90})`;
  add(svg, "text", { transform }, "network");
  return layout.nodes.map(({ box: rectangle, link: [x1, y1, x2, y2] }, node) => {
    box(rectangle, "machine");
    const line = add(svg, "line", { class: "uplink", x1, y1, x2, y2 });
    const middle = `translate(${(x1 + x2) / 2} ${(y1 + y2) / 2}) rotate(${layout.upright ? -90 : 0})`;
    add(svg, "text", { transform: middle, y: -11 }, `node ${node}`);
    return { line, load: add(svg, "text", { class: "load", transform: middle, y: 11 }) };
  });
}

// Fills #panels, side by side if they fit. `tall` lets them use all of its height.
function buildPanels(tall) {
  const [room, count, gap, caption] = [find("#panels"), steps.panels.length, 12, 28];
  const across = count * (widthWanted(steps.panels[0]) + gap) - gap <= room.clientWidth + 1;
  const [columns, rows] = across ? [count, 1] : [1, count];
  const width = Math.floor((room.clientWidth + gap) / columns) - gap;
  const height = tall ? room.clientHeight / rows - caption : Math.min(width, 420 / rows);
  room.style.gridTemplateColumns = `repeat(${columns}, minmax(0, 1fr))`;
  return steps.panels.map((panel) => buildPanel(panel, arrange(panel, width, height)));
}

function buildPanel(panel, layout) {
  const figure = add(find("#panels"), "figure");
  add(figure, "figcaption", {}, panel.title);
  const svg = add(figure, "svg", {
    width: layout.width,
    height: layout.height,
    role: "img",
    "aria-label": `${panel.title}. The list under "Who sends what" has its arrows in words.`,
  });
  const uplinks = panel.shape === "nodes" ? buildNodes(svg, layout) : [];
  const links = panel.links.map(([a, b]) => route(panel, layout, a, b).line);
  if (panel.shape === "ring") links.push(sample(1000, (share) => layout.at(share * steps.size)));
  for (const line of links) add(svg, "path", { class: "link", d: pathOf(line) });
  const arrows = add(svg, "g");
  layout.places.forEach(([x, y], rank) => {
    const node = add(svg, "g", { class: "node", transform: `translate(${x} ${y})` });
    add(node, "circle", { r: layout.radius, fill: colour(rank) });
    add(node, "text", { "font-size": Math.max(11, Math.floor(layout.radius)) }, rank);
  });
  return { panel, layout, uplinks, arrows, labels: add(svg, "g") };
}

// The classes that give a transfer its colour and its dashes.
function kindOf({ stuck, reduce, channel }) {
  if (stuck) return "stuck";
  return `${reduce ? "reduce" : "copy"}${steps.channels > 1 ? ` channel${channel}` : ""}`;
}

function drawPanel({ panel, layout, uplinks, arrows, labels }, frame) {
  arrows.replaceChildren();
  labels.replaceChildren();
  uplinks.forEach(({ line, load }, node) => {
    const chunks = frame.leaving[node];
    line.classList.toggle("busy", chunks > 0);
    load.textContent = chunks ? `${chunks} chunk${chunks > 1 ? "s" : ""}` : "";
  });

  const shown = frame.transfers
    .map((each) => ({ ...each, chunks: each.chunks.filter((chunk) => panel.chunks?.includes(chunk) ?? true) }))
    .filter((each) => each.chunks.length);
  const between = (source, dest) => shown.filter((each) => each.source === source && each.dest === dest);
  for (const transfer of shown) {
    const { source, dest } = transfer;
    const ours = between(source, dest);
    const lanes = ours.length + (panel.shape === "ring" ? 0 : between(dest, source).length);
    const { line, gap } = route(panel, layout, source, dest, ours.indexOf(transfer), lanes);
    transfer.line = line;

    const arrow = add(arrows, "g", { class: `arrow ${kindOf(transfer)}` });
    add(arrow, "path", { class: "shaft", d: pathOf(line.slice(0, -1)), "stroke-width": Math.min(2.5, 0.6 * gap) });
    const [dx, dy] = heading(line, line.length - 2);
    const transform = `translate(${line.at(-1)}) rotate(${(Math.atan2(dy, dx) * 180) / Math.PI})`;
    const half = clamp(2.5, gap / 2, 5.5);
    add(arrow, "path", { class: "head", d: `M 1 0 L -8 ${-half} L -8 ${half} Z`, transform });
  }

  // The fullest labels that all find a place. If none do, the list under the picture has to serve.
  const placed = placeLabels(panel, layout, shown, 11) ?? placeLabels(panel, layout, shown, 4) ?? [];
  for (const { transfer, text, width, centre } of placed) {
    const label = add(labels, "g", { class: `label ${kindOf(transfer)}` });
    label.style.translate = `${centre[0]}px ${centre[1]}px`;
    label.style.setProperty("--start", transfer.line[0].map((each) => `${each}px`).join(" "));
    add(label, "rect", { x: -width / 2, y: -LABEL_HEIGHT / 2, width, height: LABEL_HEIGHT, rx: 5 });
    add(label, "text", {}, text);
  }
}

// The chunks' numbers, or how many they are if that takes more than `longest` characters.
function nameChunks(chunks, longest) {
  const [first, last] = [chunks[0], chunks.at(-1)];
  const text = chunks.length > 1 && last - first === chunks.length - 1 ? `${first}-${last}` : `${chunks}`;
  return text.length > longest && chunks.length > 1 ? `×${chunks.length}` : text;
}

// A place for each label that covers no rank, arrowhead or other label, or null if there is none.
function placeLabels(panel, layout, transfers, longest) {
  const square = (centre, side) => ({ centre, width: side, height: side });
  const taken = [
    ...layout.places.map((place) => square(place, 1.8 * layout.radius)),
    ...transfers.map(({ line }) => square(line.at(-2), 8)),
  ];
  const placed = [];
  for (const transfer of transfers) {
    const text = nameChunks(transfer.chunks, longest);
    const [width, height] = [textWidth(text, 11, 700) + 7, LABEL_HEIGHT];
    const isFree = ([x, y]) =>
      Math.min(x, layout.width - x) >= width / 2 &&
      Math.min(y, layout.height - y) >= height / 2 &&
      taken.every(
        (other) =>
          Math.abs(other.centre[0] - x) > (other.width + width) / 2 ||
          Math.abs(other.centre[1] - y) > (other.height + height) / 2,
      );
    const { line } = transfer;
    const onItsOwn = (place) =>
      transfers.every((other) => other === transfer || other.line.every((point) => distance(point, place) > 9));
    const places = labelPlaces(line, panel.shape === "ring" && distance(line[0], line.at(-1)) < 44);
    const centre = places.slice(0, 12).find((place) => isFree(place) && onItsOwn(place)) ?? places.find(isFree);
    if (!centre) return null;
    taken.push({ centre, width, height });
    placed.push({ transfer, text, width, centre });
  }
  return placed;
}

// Best first: on the arrow, and then beside it. Long arrows cross, so near the sender is best.
// The labels of a `crowded` ring would hide its arrows, so they stand inside it.
function labelPlaces(line, crowded) {
  const best = crowded ? line.length / 2 : Math.min(0.4 * line.length, 10);
  const order = [...line.keys()].sort((a, b) => Math.abs(a - best) - Math.abs(b - best));
  const offsets = crowded ? [22, 30, 38, -16] : [0, 12, -12, 20, -20, 28, -28];
  return offsets.flatMap((offset) => order.map((index) => beside(line, index, offset)));
}

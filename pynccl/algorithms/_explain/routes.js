// Finds the way of an arrow from one rank to another, past all the others.
// A line is a list of points [x, y] that lie close together.

const POINT_SPACING = 4;

const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const blend = (a, b, share) => [a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share];
const pathOf = (line) => `M ${line.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join(" L ")}`;

function sample(length, pointAt) {
  const count = Math.max(16, Math.ceil(length / POINT_SPACING));
  return Array.from({ length: count + 1 }, (_, index) => pointAt(index / count));
}

// The direction of a line at one of its points, as a vector of length 1.
function heading(line, index) {
  const [before, after] = [line[Math.max(0, index - 1)], line[Math.min(line.length - 1, index + 1)]];
  const length = distance(before, after);
  return [(after[0] - before[0]) / length, (after[1] - before[1]) / length];
}

// The point that lies `offset` to the right of a line.
function beside(line, index, offset) {
  const [dx, dy] = heading(line, index);
  return [line[index][0] - offset * dy, line[index][1] + offset * dx];
}

// Straight, or bowed to one side by `bend` in the middle.
function bowed(from, to, bend) {
  return sample(distance(from, to) + 2 * Math.abs(bend), (share) => {
    const [x, y] = blend(from, to, share);
    const offset = (bend * 4 * share * (1 - share)) / distance(from, to);
    return [x - offset * (to[1] - from[1]), y + offset * (to[0] - from[0])];
  });
}

// Along the gaps between the rows and columns of a grid, which are always free.
function throughGaps({ grid }, from, to) {
  const toward = (axis) => ((Math.sign(to[axis] - from[axis]) || (from[axis] > grid[axis] + 1 ? -1 : 1)) * grid[axis]) / 2;
  const [dx, dy] = [toward(0), toward(1)];
  const enter = [from[0] + dx, from[1] + dy];
  const leave = [to[0] + (to[0] === from[0] ? dx : -dx), to[1] + (to[1] === from[1] ? dy : -dy)];
  const corners = [from, enter, [leave[0], enter[1]], leave, to];
  const line = corners.slice(1).flatMap((end, index) => {
    const count = Math.round(distance(corners[index], end) / POINT_SPACING);
    return Array.from({ length: count }, (_, step) => blend(corners[index], end, step / count));
  });
  const smooth = (point, index) => (line[index - 2] && line[index + 2] ? blend(line[index - 2], line[index + 2], 0.5) : point);
  return [...line.map(smooth), to];
}

// How near a line comes to the rim of a rank other than its own two, or to the drawing's edge.
function clearance(layout, line, source, dest) {
  let least = Infinity;
  for (const [x, y] of line) least = Math.min(least, x, y, layout.width - x, layout.height - y);
  layout.places.forEach(([x, y], rank) => {
    if (rank === source || rank === dest) return;
    let nearest = Infinity;
    for (const point of line) nearest = Math.min(nearest, (point[0] - x) ** 2 + (point[1] - y) ** 2);
    least = Math.min(least, Math.sqrt(nearest) - layout.radius);
  });
  return least;
}

// The straightest line with `room` on both sides, or else the one with the most.
function findLine(panel, layout, source, dest, room) {
  const [from, to] = [layout.places[source], layout.places[dest]];
  if (panel.shape === "ring") {
    const length = steps.size > 2 ? distance(from, to) : 2 * distance(from, to);
    return sample(length, (share) => layout.at(source + share));
  }
  if (source > dest) return findLine(panel, layout, dest, source, room).reverse();
  const bends = panel.shape === "nodes" ? [0] : [0, 15, -15, 30, -30, 50, -50, 80, -80, 130, -130];
  let best = { clearance: -Infinity };
  for (const bend of bends) {
    const line = bowed(from, to, bend);
    const found = { line, clearance: clearance(layout, line, source, dest) };
    if (found.clearance >= room) return line;
    if (found.clearance > best.clearance) best = found;
  }
  return panel.shape === "nodes" ? throughGaps(layout, from, to) : best.line;
}

// From rim to rim. Arrows that share their ranks run in `lanes` side by side; this is in `lane`.
function route(panel, layout, source, dest, lane = 0, lanes = 1) {
  const gap = Math.min(11, (1.7 * layout.radius) / lanes);
  const middle = findLine(panel, layout, source, dest, 4 + (gap * lanes) / 2);
  const outside = (point) => [source, dest].every((rank) => distance(point, layout.places[rank]) > layout.radius + 1);
  const line = middle.map((_, index) => beside(middle, index, ((lanes - 1) / 2 - lane) * gap));
  return { line: line.filter(outside), gap };
}

// Places the ranks: in their nodes, as two trees, or around an oval. All lengths are pixels.
//
// `arrange` is offered a width and a height. It keeps to the width, and takes more height where the
// ranks would be too small otherwise. It returns the size that it took, the ranks' `radius` and
// their `places`.

const [LEAST_RADIUS, MOST_RADIUS] = [10, 20];
const LEAST_SPACING = 38; // from a rank to the next, which leaves room for an arrow
const LEAST_TREE_COLUMN = 13; // ranks of one level are two columns apart
const NETWORK = 22; // the thickness of the bar that stands for it
const UPLINK = 88; // the length of a node's link to it

const nodeOf = (rank) => Math.floor((rank * steps.nodes) / steps.size);
const radiusFor = (spacing) => clamp(LEAST_RADIUS, spacing / 4.2, MOST_RADIUS);

function arrange(panel, width, height) {
  return { nodes: inNodes, tree: asTree, ring: onOval, chords: onOval }[panel.shape](panel, width, height);
}

// The width that a panel needs to be drawn well in a window of ordinary height.
function widthWanted(panel) {
  if (panel.shape === "tree") return Math.max(260, 18 * steps.size);
  if (panel.shape !== "nodes") return clamp(400, 17 * steps.size, 640);
  const longer = Math.max(steps.nodes, steps.size / steps.nodes);
  return clamp(480, NETWORK + UPLINK + 56 * longer, 720);
}

// Clockwise from the top. The oval is a circle, with straight sides put in if that is too short.
function onOval(panel, width, height) {
  const orbit = panel.inner < steps.size ? 54 : 0; // from the inner ranks to the outer
  const margin = MOST_RADIUS + 2 + orbit;
  const spacing = LEAST_SPACING + (steps.channels > 1 ? 8 : 0);
  const widest = width / 2 - margin;
  const comfortable = Math.max(170, (panel.inner * 110) / (2 * Math.PI));
  const needed = (panel.inner * spacing) / (2 * Math.PI);
  const bend = Math.min(widest, Math.max(needed, 90, Math.min(comfortable, height / 2 - margin)));
  const side = Math.max(0, Math.PI * (needed - bend));
  const half = Math.PI * bend + side;

  // `seat` may have a fraction. The second half of the oval is the first, turned round.
  function at(seat, outward = 0) {
    const along = ((seat / panel.inner) * 2 * half) % (2 * half);
    const [sign, rest] = along < half ? [1, along] : [-1, along - half];
    const down = clamp(0, rest - (Math.PI * bend) / 2, side);
    const [angle, reach] = [(rest - down) / bend, bend + outward];
    const [x, y] = [reach * Math.sin(angle), down - side / 2 - reach * Math.cos(angle)];
    return [width / 2 + sign * x, margin + bend + side / 2 + sign * y];
  }
  return {
    width,
    height: 2 * (margin + bend) + side,
    radius: radiusFor(Math.min((2 * half) / panel.inner, orbit || Infinity)),
    places: allRanks().map((rank) => at(rank, rank < panel.inner ? 0 : orbit)),
    at,
  };
}

// The root is at the top, or at the left if the ranks do not fit side by side.
function asTree(panel, width, height) {
  const margin = MOST_RADIUS + 2;
  const [columns, levels] = [Math.max(1, steps.size - 1), Math.max(1, ...panel.depths)];
  const sideways = (width - 2 * margin) / columns < LEAST_TREE_COLUMN;
  const column = sideways ? 16 : Math.min(70, (width - 2 * margin) / columns);
  const level = sideways
    ? Math.min(90, (width - 2 * margin) / levels)
    : clamp(46, (height - 2 * margin) / levels, 90);
  const point = (across, down) => (sideways ? [down, across] : [across, down]);
  const size = point(2 * margin + (steps.size - 1) * column, 2 * margin + levels * level);
  return {
    width: size[0],
    height: size[1],
    radius: clamp(LEAST_RADIUS, Math.min(0.75 * column, level / 4.5), MOST_RADIUS),
    places: panel.depths.map((depth, rank) => {
      const order = (rank - panel.first + steps.size) % steps.size;
      return point(margin + order * column, margin + depth * level);
    }),
  };
}

// A box for each node with its ranks in a line, and a link from each box to the network. The boxes
// lie to the right of the network, or stand `upright` below it, whichever leaves more room.
function inNodes(panel, width, height) {
  const [perNode, edge] = [steps.size / steps.nodes, NETWORK + UPLINK];
  const fit = (room, count) => Math.min(110, (room - 2) / count);
  const lying = [fit(width - edge, perNode), Math.max(52, fit(height, steps.nodes))];
  const standing = [Math.max(52, fit(height - edge, perNode)), fit(width, steps.nodes)];
  const overflows = [lying[1] * steps.nodes > height, edge + standing[0] * perNode > height];
  const merit = (spacings, index) => Math.min(...spacings) - (overflows[index] ? 8 : 0);
  const upright = merit(standing, 1) > merit(lying, 0);
  const [seat, apart] = upright ? standing : lying;

  const radius = radiusFor(Math.min(seat, apart));
  const point = (along, across) => (upright ? [across, along] : [along, across]);
  const middle = (node) => 1 + (node + 0.5) * apart;
  const box = radius + 7; // from a rank's centre to the side of its node
  const size = point(edge + perNode * seat + 2, steps.nodes * apart + 2);
  return {
    width: size[0],
    height: size[1],
    radius,
    upright,
    grid: point(seat, apart),
    places: allRanks().map((rank) => point(edge + ((rank % perNode) + 0.5) * seat, middle(nodeOf(rank)))),
    network: [...point(1, middle(0) - box), ...point(NETWORK - 1, (steps.nodes - 1) * apart + 2 * box)],
    nodes: Array.from({ length: steps.nodes }, (_, node) => ({
      box: [...point(edge, middle(node) - box), ...point(perNode * seat, 2 * box)],
      link: [...point(NETWORK, middle(node)), ...point(edge, middle(node))],
    })),
  };
}

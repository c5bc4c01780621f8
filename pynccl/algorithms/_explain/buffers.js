// The table that follows the chunks.

const MOST_STRIPES_LABELLED = 64; // in a row; beyond this, a stripe is too narrow for its rank's number
const MOST_RANKS_ROOMY = 16; // beyond this, the table is packed

const allRanks = () => [...Array(steps.size).keys()];

function buildBuffers() {
  const table = find("#buffers");
  const columns = steps.columns.length;
  const packed = Math.max(steps.size, columns) > MOST_RANKS_ROOMY;
  table.classList.toggle("packed", packed);
  table.style.setProperty("--rows", steps.size);
  table.style.minWidth = `${40 + columns * (packed ? 18 : 26)}px`;
  const head = add(add(table, "thead"), "tr");
  add(head, "th", { scope: "col" }, steps.scattered ? "from" : "rank");
  for (const name of steps.columns) {
    add(head, "th", { scope: "col", title: name }, columns <= 8 ? name : name.split(" ")[1]);
  }

  let note = "A column is a chunk. It has the colour of the rank that its data came from.";
  if (steps.reducing) note = "A column is a chunk. It has a stripe for each rank whose contribution it holds.";
  if (steps.scattered) note = "A cell is what the row's rank has for the column's, coloured by where it is.";
  find("#cell-note").textContent = note;
  find("#buffers-title").textContent = steps.scattered
    ? "Where each chunk then is"
    : "What each rank then holds";

  const body = add(table, "tbody");
  return allRanks().map((rank) => {
    const row = add(body, "tr");
    add(add(row, "th", { scope: "row" }), "span", {}, rank).style.background = colour(rank);
    return steps.columns.map(() => add(row, "td"));
  });
}

// `counts` has a digit for each rank: 0 absent, 1 present, 2 counted more than once.
function paint(cell, counts) {
  if (cell.dataset.counts === counts) return;
  cell.dataset.counts = counts;
  const present = allRanks().filter((rank) => counts[rank] !== "0");
  const slots = steps.reducing ? allRanks() : present;
  const stripes = slots.map((rank, slot) => {
    const fill = ["transparent", colour(rank), "var(--ink)"][counts[rank]];
    return `${fill} ${(100 * slot) / slots.length}% ${(100 * (slot + 1)) / slots.length}%`;
  });
  cell.style.backgroundImage = slots.length ? `linear-gradient(to right, ${stripes})` : "none";

  const names = present.map((rank) => (counts[rank] === "2" ? `${rank} (twice)` : rank));
  const where = steps.scattered ? "on" : "from";
  cell.title = names.length ? `${where} rank${names.length > 1 ? "s" : ""} ${names.join(", ")}` : "empty";
  cell.setAttribute("aria-label", cell.title);
  cell.replaceChildren();
  if (slots.length * steps.columns.length <= MOST_STRIPES_LABELLED) {
    const numbers = add(cell, "div", { "aria-hidden": "true" });
    for (const rank of slots) {
      add(numbers, "span", { "data-count": counts[rank] }, ["", rank, "!"][counts[rank]]);
    }
  }
}

function drawBuffers(cells, index) {
  const latest = new Map();
  steps.frames.slice(0, index + 1).forEach((frame, when) => {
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

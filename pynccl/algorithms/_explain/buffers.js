// The table that follows the chunks. What a cell shows depends on how wide it can be.

const ROW_HEAD = 34; // the width of the column of ranks
const LEAST_STRIPE = 4;
const LINE = 12; // the height of a line of text in a cell

const CELL_NOTES = {
  numbered: "A column is a chunk. It has a stripe for each rank whose contribution it holds.",
  striped: "A column is a chunk. It has a stripe in the colour of each rank whose contribution it holds.",
  counted: "A column is a chunk. A cell counts the contributions that it holds.",
  copied: "A column is a chunk. A cell names the rank that its data came from.",
  scattered: "A cell is the chunk that the row's rank has for the column's: its number, and the rank that it is on.",
};

const isPacked = () => Math.max(steps.size, steps.columns.length) > 13;
const cellGap = () => (steps.size > 16 ? 1 : isPacked() ? 2 : 6);
const chunkAt = (row, column) => row * steps.columns.length + column;
const shortName = (name) => name.split(" ")[1];

// The ways to show a cell, each with the width that it needs. The most telling comes first.
function cellStyles() {
  const head = textWidth(shortName(steps.columns.at(-1)), 11) + 3;
  const rank = textWidth(steps.size - 1, 11, 700) + 2;
  let styles = [["copied", rank]];
  if (steps.scattered) {
    const parts = [textWidth(chunkAt(steps.size, -1), 11, 700), textWidth(`on ${steps.size - 1}`, 11)];
    styles = [["scattered", parts[0] + parts[1] + 8], ["scattered", Math.max(...parts) + 2, 2]];
  } else if (steps.reducing) {
    const count = textWidth(`${steps.size}${data.problems.length ? "!" : ""}`, 11) + 3;
    styles = [["numbered", steps.size * rank], ["striped", steps.size * LEAST_STRIPE], ["counted", count]];
  }
  return styles.map(([name, width, lines = 1]) => ({ name, lines, width: Math.max(head, width) }));
}

const tableWidth = (style) => ROW_HEAD + steps.columns.length * (style.width + cellGap()) + 2 * cellGap();

// Fills #buffers. Columns that do not fit go on in a further table below. `tall` lets it use all of
// its height. Returns the style, and the cells by row and column.
function buildBuffers(tall) {
  const [room, gap, styles] = [find("#buffers"), cellGap(), cellStyles()];
  const style = styles.find((each) => tableWidth(each) <= room.clientWidth) ?? styles.at(-1);
  find("#cell-note").textContent = CELL_NOTES[style.name];
  find("#buffers-title").textContent = steps.scattered ? "Where each chunk then is" : "What each rank then holds";

  const across = room.clientWidth - ROW_HEAD - 2 * gap;
  const tables = Math.ceil(steps.columns.length / Math.max(1, Math.floor(across / (style.width + gap))));
  const perTable = Math.ceil(steps.columns.length / tables);
  const width = Math.floor(across / perTable) - gap;
  const offered = tall ? (room.clientHeight / tables - 18 - 2 * gap) / steps.size - gap : isPacked() ? 16 : 26;
  room.className = `${style.name} ${isPacked() ? "packed" : ""}`;
  room.style.setProperty("--gap", `${gap}px`);
  room.style.setProperty("--row", `${clamp(style.lines * LINE, Math.floor(offered), 72)}px`);
  // A lecture hall needs larger digits, where there is room for them.
  const large = width >= 1.3 * style.width && offered >= 20 * style.lines;
  room.style.fontSize = large ? "14px" : "11px";
  const spelled = textWidth(steps.columns.at(-1), large ? 14 : 11) + 4 <= width;

  const cells = allRanks().map(() => []);
  for (let first = 0; first < steps.columns.length; first += perTable) {
    const names = steps.columns.slice(first, first + perTable);
    const table = add(room, "table");
    table.style.width = `${ROW_HEAD + 2 * gap + names.length * (width + gap)}px`;
    const head = add(add(table, "thead"), "tr");
    add(head, "th", { scope: "col", style: `width: ${ROW_HEAD}px` }, steps.scattered ? "from" : "rank");
    names.forEach((name, index) => {
      const channel = steps.channels > 1 ? `channel${(first + index) % steps.channels}` : "";
      add(head, "th", { scope: "col", title: name, class: channel }, spelled ? name : shortName(name));
    });
    const body = add(table, "tbody");
    for (const rank of allRanks()) {
      const row = add(body, "tr");
      add(add(row, "th", { scope: "row" }), "span", {}, rank).style.background = colour(rank);
      cells[rank].push(...names.map(() => add(row, "td")));
    }
  }
  return { style: style.name, cells };
}

// `counts` has a digit for each rank: 0 absent, 1 present, 2 counted more than once.
function paint(cell, style, counts, chunk) {
  if (cell.dataset.counts === counts) return;
  cell.dataset.counts = counts;
  const present = allRanks().filter((rank) => counts[rank] !== "0");
  const names = present.map((rank) => (counts[rank] === "2" ? `${rank} (twice)` : rank));
  const where = steps.scattered ? "on" : "from";
  cell.title = names.length ? `${where} rank${names.length > 1 ? "s" : ""} ${names.join(", ")}` : "empty";
  cell.replaceChildren();

  if (style === "counted") {
    cell.style.setProperty("--share", present.length / steps.size);
    cell.textContent = `${present.length}${counts.includes("2") ? "!" : ""}`;
    return;
  }
  const slots = steps.reducing ? allRanks() : present;
  const stripes = slots.map((rank, slot) => {
    const fill = ["transparent", colour(rank), "var(--ink)"][counts[rank]];
    return `${fill} ${(100 * slot) / slots.length}% ${(100 * (slot + 1)) / slots.length}%`;
  });
  cell.style.backgroundImage = slots.length ? `linear-gradient(to right, ${stripes})` : "none";
  cell.setAttribute("aria-label", steps.scattered ? `chunk ${chunk}, ${cell.title}` : cell.title);
  if (style === "striped") return;
  const text = add(cell, "div", { "aria-hidden": "true", class: present.length ? "" : "lost" });
  if (steps.scattered) add(text, "b", {}, chunk);
  for (const rank of slots) {
    const name = steps.scattered ? `on ${rank}` : ["", rank, "!"][counts[rank]];
    add(text, "span", { "data-count": counts[rank] }, name);
  }
}

function drawBuffers({ style, cells }, index) {
  const latest = new Map();
  steps.frames.slice(0, index + 1).forEach((frame, when) => {
    for (const [row, column, counts, done] of frame.changes) {
      latest.set(cells[row][column], { counts, done, when, chunk: chunkAt(row, column) });
    }
  });
  const ended = index === steps.frames.length - 1;
  const faulty = new Set(ended ? steps.faulty.map(([row, column]) => cells[row][column]) : []);
  for (const [cell, { counts, done, when, chunk }] of latest) {
    paint(cell, style, counts, chunk);
    cell.classList.toggle("fresh", index > 0 && when === index);
    cell.classList.toggle("done", done);
    cell.classList.toggle("wrong", counts.includes("2") || faulty.has(cell));
  }
}

// Puts the page together, and moves through the steps.

const PLAY_MILLISECONDS = 1000;
const PHONE = 700; // its greatest width, as in page.css
const CARD_EDGES = 30; // the padding and borders on both sides of a card

const lastFrame = steps ? steps.frames.length - 1 : 0;
let drawings, buffers; // as `fitStage` has built them
let fittedWidth = 0;
let current = 0;
let timer = null;

function listTransfers(transfers) {
  const list = find("#transfers");
  list.replaceChildren();
  for (const transfer of transfers) {
    const { source, dest, reduce, name, channel, stuck } = transfer;
    const item = add(list, "li", {}, `Rank ${source} ${stuck ? "is to send" : "sends"} ${name} to rank ${dest}: `);
    const how = `${reduce ? "reduce" : "copy"}${steps.channels > 1 ? ` on channel ${channel}` : ""}`;
    add(item, "b", { class: kindOf(transfer) }, stuck ? "never arrives" : how);
    if (steps.nodes < steps.size && nodeOf(source) !== nodeOf(dest)) item.append(", between nodes");
  }
  if (!transfers.length) add(list, "li", {}, "Nothing is on its way.");
}

// Steps count from 0, as in `schedule.steps`, so this says what is left and not what is done.
function progress(index) {
  const left = lastFrame - index;
  if (index === 0) return `${left} step${left === 1 ? "" : "s"} to go`;
  return left ? `${left} more to go` : "the last";
}

function crossing(index) {
  const buffers = (frames) => {
    const chunks = frames.flatMap((frame) => frame.leaving).reduce((sum, each) => sum + each, 0);
    return rounded(chunks / steps.columns.length);
  };
  const [now, soFar] = [[steps.frames[index]], steps.frames.slice(0, index + 1)].map(buffers);
  return `Between nodes: ${now} × buffer in this step, ${soFar} so far.`;
}

function show(index) {
  current = Math.max(0, Math.min(lastFrame, index));
  const frame = steps.frames[current];
  for (const drawing of drawings) drawPanel(drawing, frame);
  drawBuffers(buffers, current);
  listTransfers(frame.transfers);
  find("#status").textContent = `${frame.title} (${progress(current)})`;
  if (steps.nodes > 1) find("#crossing").textContent = crossing(current);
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

function buildControls() {
  const commands = [
    ["#first", "Home", () => go(0)],
    ["#back", "ArrowLeft", () => go(current - 1)],
    ["#play", " ", playOrPause],
    ["#next", "ArrowRight", () => go(current + 1)],
    ["#last", "End", () => go(lastFrame)],
  ];
  for (const [button, , command] of commands) {
    find(button).addEventListener("click", command);
    // A click gives the button no focus, or Space would press it again and not play.
    find(button).addEventListener("mousedown", (event) => {
      event.preventDefault();
      document.activeElement.blur();
    });
  }
  find("#slider").addEventListener("input", (event) => go(Number(event.target.value)));
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    // Leave alone the browser's shortcuts, and the keys of a menu or of a button reached by Tab.
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (key === " " && target.matches("button")) return;
    if (target.matches("select")) return;
    const command = commands.find((each) => each[1] === key);
    if (!command) return;
    event.preventDefault();
    command[2]();
  });
  find("#slider").max = lastFrame;
}

function buildLegend() {
  const channels = steps.channels > 1 ? [...Array(steps.channels).keys()] : [];
  const keys = [
    ...["reduce", "copy"].map((kind) => [channels.length ? `${kind} s0` : kind, kind]),
    ...channels.map((channel) => [`channel${channel}`, `channel ${channel}`]),
    ...(steps.frames.at(-1).transfers[0]?.stuck ? [["stuck", "never arrives"]] : []),
  ];
  for (const [kind, name] of keys) {
    const entry = add(find("#legend"), "span");
    add(entry, "span", { class: `key ${kind}` });
    entry.append(` ${name}`);
  }
  find("#fault-note").hidden = !steps.faulty.length;
}

// The picture and the table stand side by side if the table fits there in any of its styles.
function fitStage() {
  const stage = find("#stage");
  for (const id of ["#panels", "#buffers"]) find(id).replaceChildren();
  const both = stage.clientWidth - 2 * CARD_EDGES - 10;
  const panel = widthWanted(steps.panels[0]);
  const widths = cellStyles().map(tableWidth);
  const tableBeside = (picture) => widths.find((width) => width + picture <= both);
  const picture = [steps.panels.length * (panel + 12), panel].find(tableBeside);
  stage.style.gridTemplateColumns = "minmax(0, 1fr)";
  if (picture) {
    const spare = both - picture - tableBeside(picture);
    stage.style.gridTemplateColumns = `${Math.floor(picture + spare / 2) + CARD_EDGES}px minmax(0, 1fr)`;
  }
  if (steps.nodes > 1) find("#crossing").textContent = crossing(current);
  buffers = buildBuffers(Boolean(picture));
  drawings = buildPanels(Boolean(picture));
  show(current);
}

function fit() {
  const width = document.documentElement.clientWidth;
  if (!width) return; // in a notebook's hidden cell; it is resized when it is shown
  if (width === fittedWidth && width <= PHONE) return; // a phone's height changes as it scrolls
  fittedWidth = width;
  const scrolled = scrollY;
  if (steps) fitStage();
  if (data.times) plotAllTimes(data.times);
  if (data.model) plotModel(data.model);
  scrollTo(0, scrolled);
}

find("#idea").textContent = data.idea;
find("#too-many").hidden = !data.tooMany;
find("#problems").hidden = !data.problems.length;
for (const problem of data.problems) {
  add(find("#problems ul"), "li", { class: problem.includes("\n") ? "traceback" : "" }, problem);
}
if (data.costs) buildCosts(data.costs);
if (data.times) buildTimes(data.times);
if (data.model) buildModel(data.model);
document.body.classList.toggle("stepless", !steps);
if (steps) {
  buildControls();
  buildLegend();
}
fit();
addEventListener("resize", fit);

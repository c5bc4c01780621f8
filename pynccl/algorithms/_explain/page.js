// Puts the page together, and moves through the steps.

const PLAY_MILLISECONDS = 1000;

const lastFrame = steps ? steps.frames.length - 1 : 0;
const drawings = steps?.panels.map(buildPanel);
const cells = steps && buildBuffers();
let current = 0;
let timer = null;

function listTransfers(transfers) {
  const list = find("#transfers");
  list.replaceChildren();
  for (const { source, dest, reduce, name } of transfers) {
    const item = add(list, "li", {}, `Rank ${source} sends ${name} to rank ${dest}: `);
    add(item, "b", { class: reduce ? "reduce" : "copy" }, reduce ? "reduce" : "copy");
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
  drawBuffers(cells, current);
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
  for (const [button, , command] of commands) find(button).addEventListener("click", command);
  find("#slider").addEventListener("input", (event) => go(Number(event.target.value)));
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    // Leave alone the browser's shortcuts, and the keys of a button, a menu or a table that scrolls.
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (key === " " && target.matches("button")) return;
    if (target.matches("select")) return;
    if (target.matches(".scroll") && target.scrollWidth > target.clientWidth) return;
    const command = commands.find((each) => each[1] === key);
    if (!command) return;
    event.preventDefault();
    command[2]();
  });
  find("#slider").max = lastFrame;
}

find("#idea").textContent = data.idea;
find("#problems").hidden = !data.problems.length;
for (const problem of data.problems) add(find("#problems ul"), "li", {}, problem);
if (data.costs) buildCosts(data.costs);
if (data.times) buildTimes(data.times);
if (data.model) buildModel(data.model);
document.body.classList.toggle("stepless", !steps);
if (steps) {
  find("#stage").className = steps.panels[0].shape;
  find("#stage").classList.toggle("crowded", steps.size > MOST_RANKS_ROOMY);
  buildControls();
  show(0);
}

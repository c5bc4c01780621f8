// What stands below the steps: the costs, the simulated times and the model of NCCL's choice.

function buildCosts(costs) {
  find("#costs").hidden = false;
  for (const [name, value, meaning] of costs) {
    const group = add(find("#costs dl"), "div");
    add(group, "dt", {}, name);
    for (const text of [value, meaning]) add(group, "dd", {}, typeset(text));
  }
}

// A power of ten.
function nameSeconds(exponent) {
  const thousands = Math.max(-3, Math.min(0, Math.floor(exponent / 3)));
  return `${rounded(10 ** (exponent - 3 * thousands))} ${["ns", "µs", "ms", "s"][thousands + 3]}`;
}

// Empties a chart, and returns its width.
function clearChart(chart, height) {
  chart.replaceChildren();
  chart.setAttribute("height", height);
  return chart.clientWidth;
}

// Names as many places along x as there is room for, from the right, so that the largest is named.
function nameAxis(chart, names, x, y) {
  let free = chart.clientWidth;
  for (let index = names.length - 1; index >= 0; index--) {
    const half = textWidth(names[index], 12) / 2;
    if (!names[index] || x(index) + half > free) continue;
    add(chart, "text", { x: x(index), y }, names[index]);
    free = x(index) - half - 10;
  }
}

// Both axes are logarithmic. `places` are the logarithms along x, and `names` label some of them.
// A curve has a time for each place, or null. The first curve is that of the chosen schedule.
function plotTimes(chart, places, names, curves, caption) {
  const exponents = curves.flat().filter(Boolean).map(Math.log10);
  const low = Math.floor(Math.min(...exponents));
  const high = Math.max(low + 1, Math.ceil(Math.max(...exponents)));
  const left = Math.max(56, textWidth(nameSeconds(high), 12) + 8);
  const [right, top, bottom] = [clearChart(chart, 292) - 22, 12, 250];
  const span = places.at(-1) - places[0] || 1;
  const x = (index) => left + ((right - left) * (places[index] - places[0])) / span;
  const y = (exponent) => bottom - ((bottom - top) * (exponent - low)) / (high - low);

  for (let exponent = low; exponent <= high; exponent++) {
    add(chart, "line", { class: "grid", x1: left, x2: right, y1: y(exponent), y2: y(exponent) });
    add(chart, "text", { x: left / 2, y: y(exponent) }, nameSeconds(exponent));
  }
  nameAxis(chart, names, x, bottom + 14);
  add(chart, "text", { x: (left + right) / 2, y: bottom + 33 }, caption);

  curves.forEach((times, number) => {
    const series = add(chart, "g", { class: `series s${number}` });
    const points = times.flatMap((time, index) => (time ? [[x(index), y(Math.log10(time))]] : []));
    add(series, "polyline", { points: points.join(" ") });
    if (number === 0) for (const [cx, cy] of points) add(series, "circle", { cx, cy, r: 3 });
  });
}

function buildTimes(times) {
  find("#times").hidden = false;
  find("#links").textContent = typeset(times.links);
  for (const size of times.tabled) add(find("#compared thead tr"), "th", {}, size);
  find("#fastest").hidden = times.rows.length === 1;
  times.rows.forEach(([name, stepCount, crossing, tabled, fastest], number) => {
    const row = add(find("#compared tbody"), "tr");
    const cell = add(row, "td");
    add(cell, "span", { class: `key s${number}` });
    cell.append(name);
    for (const text of [stepCount, crossing]) add(row, "td", {}, typeset(text));
    tabled.forEach((text, size) => add(add(row, "td"), fastest[size] ? "mark" : "span", {}, typeset(text)));
  });
  for (const name of times.sizes) add(find("#size"), "option", {}, name);
  find("#size").value = "1 MiB";
  find("#size").addEventListener("change", () => plotAllTimes(times));
  find("#gaps").hidden = times.seconds[0].every(Boolean);
}

function plotAllTimes(times) {
  plotTimes(
    find("#by-size"),
    [...times.sizes.keys()],
    times.sizes.map((name, index) => (index % 5 === 2 ? name : "")),
    times.seconds.map((byRanks) => byRanks[times.here]),
    `size of buffer, on ${times.ranks[times.here]} ranks`,
  );
  const curves = times.seconds.map((byRanks) => byRanks.map((each) => each?.[find("#size").selectedIndex]));
  const names = times.ranks.map(String);
  plotTimes(find("#by-ranks"), times.ranks.map(Math.log2), names, curves, `ranks, ${times.grows}`);
}

const tintOf = (protocol) => `--tint: var(--${protocol})`;

function buildModel(model) {
  find("#model").hidden = false;
  find("#assumptions").textContent = model.assumptions.replaceAll("`", "");
  find("#protocols").textContent = model.protocols;
  for (const { algorithm, protocol, latency, bandwidth, wins } of model.choices) {
    const row = add(find("#choices tbody"), "tr");
    const name = add(row, "td", { style: "white-space: nowrap" });
    add(name, "span", { class: `key ${algorithm}`, style: tintOf(protocol) });
    name.append(`${algorithm} ${protocol}`);
    const sizes = wins.map((run) => run.name).join(", ") || "never";
    for (const text of [latency, bandwidth, sizes]) add(row, "td", {}, text);
  }
}

function plotModel(model) {
  const chart = find("#chart");
  const levels = [0, 0.25, 0.5, 0.75, 1].map((share) => share * model.ceiling);
  const widest = Math.max(...levels.map((level) => textWidth(rounded(level), 12)));
  const [left, right, top, bottom] = [24 + widest, clearChart(chart, 312) - 8, 34, 270];
  const x = (column) => left + ((right - left) * (column + 0.5)) / model.sizes.length;
  const y = (bandwidth) => bottom - ((bottom - top) * bandwidth) / model.ceiling;
  for (const level of levels) {
    add(chart, "line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) });
    add(chart, "text", { x: left - 4 - widest / 2, y: y(level) }, rounded(level));
  }
  nameAxis(chart, model.sizes.map((name, column) => (column % 4 === 1 ? name : "")), x, bottom + 14);
  add(chart, "text", { x: (left + right) / 2, y: bottom + 33 }, "buffer size, shaded by the winner");
  const upright = `translate(8 ${(top + bottom) / 2}) rotate(-90)`;
  add(chart, "text", { transform: upright }, "bus bandwidth, GB/s");

  for (const { algorithm, protocol, curve, wins } of model.choices) {
    const style = tintOf(protocol);
    for (const { first, last } of wins) {
      const width = x(last + 0.5) - x(first - 0.5) - 1;
      const band = { x: x(first - 0.5), y: 0, width, height: bottom };
      add(chart, "rect", { class: `band ${algorithm}`, style, ...band });
      if ([algorithm, protocol].some((name) => textWidth(name, 12) > width)) continue; // the table has it
      add(chart, "text", { class: "winner", x: x((first + last) / 2), y: 10 }, algorithm);
      add(chart, "text", { class: "winner", x: x((first + last) / 2), y: 24 }, protocol);
    }
    const points = curve.map((value, column) => `${x(column)},${y(value)}`).join(" ");
    add(chart, "polyline", { class: `curve ${algorithm}`, style, points });
  }
}

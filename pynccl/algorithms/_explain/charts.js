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

// Both axes are logarithmic. `places` are the logarithms along x, and `names` label some of them.
// A curve has a time for each place, or null. The first curve is that of the chosen schedule.
function plotTimes(chart, places, names, curves, caption) {
  const [left, right, top, bottom] = [56, 536, 12, 250];
  const exponents = curves.flat().filter(Boolean).map(Math.log10);
  const low = Math.floor(Math.min(...exponents));
  const high = Math.max(low + 1, Math.ceil(Math.max(...exponents)));
  const span = places.at(-1) - places[0] || 1;
  const x = (index) => left + ((right - left) * (places[index] - places[0])) / span;
  const y = (exponent) => bottom - ((bottom - top) * (exponent - low)) / (high - low);

  chart.replaceChildren();
  chart.setAttribute("viewBox", "0 0 560 292");
  for (let exponent = low; exponent <= high; exponent++) {
    add(chart, "line", { class: "grid", x1: left, x2: right, y1: y(exponent), y2: y(exponent) });
    add(chart, "text", { x: left - 28, y: y(exponent) }, nameSeconds(exponent));
  }
  let free = Infinity; // from the right, so that the largest is always named
  for (let index = names.length - 1; index >= 0; index--) {
    if (!names[index] || x(index) > free) continue;
    add(chart, "text", { x: x(index), y: bottom + 13 }, names[index]);
    free = x(index) - 30;
  }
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
  times.rows.forEach(([name, ...figures], number) => {
    const row = add(find("#compared tbody"), "tr");
    const cell = add(row, "td");
    add(cell, "span", { class: `key s${number}` });
    cell.append(name);
    for (const text of figures) add(row, "td", {}, typeset(text));
  });

  plotTimes(
    find("#by-size"),
    [...times.sizes.keys()],
    times.sizes.map((name, index) => (index % 5 === 2 ? name : "")),
    times.seconds.map((byRanks) => byRanks[times.here]),
    `size of buffer, on ${times.ranks[times.here]} ranks`,
  );
  const select = find("#size");
  for (const name of times.sizes) add(select, "option", {}, name);
  select.value = "1 MiB";
  const plotByRanks = () => {
    const curves = times.seconds.map((byRanks) => byRanks.map((each) => each?.[select.selectedIndex]));
    const names = times.ranks.map(String);
    plotTimes(find("#by-ranks"), times.ranks.map(Math.log2), names, curves, `ranks, ${times.grows}`);
  };
  select.addEventListener("change", plotByRanks);
  plotByRanks();
  find("#gaps").hidden = times.seconds[0].every(Boolean);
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
    add(chart, "text", { x: left - 18, y: y(level) }, rounded(level));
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

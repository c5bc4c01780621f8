// Lists what a reader could not make out on the page as it now stands.
(() => {
  const [LEAST_TEXT, LEAST_STRIPE, SLACK] = [11, 3, 0.6]; // pixels
  const faults = [];
  const all = (selector) => [...document.querySelectorAll(selector)];
  const box = (element) => element.getBoundingClientRect();
  const name = (element) => `"${element.textContent.trim().slice(0, 20)}" in #${element.closest("[id]")?.id}`;
  const within = (a, b) =>
    Math.min(a.left - b.left, b.right - a.right, a.top - b.top, b.bottom - a.bottom) >= -SLACK;
  const meet = (a, b) =>
    Math.min(a.right - b.left, b.right - a.left, a.bottom - b.top, b.bottom - a.top) > SLACK;
  for (const animation of document.getAnimations()) animation.finish();
  scrollTo(0, 0);

  // Every line of text, as a box that is as high as its letters.
  const lines = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const element = walker.currentNode.parentElement;
    if (!walker.currentNode.data.trim() || !element.checkVisibility()) continue;
    const matrix = element.getScreenCTM?.() ?? { a: 1, b: 0 };
    const size = parseFloat(getComputedStyle(element).fontSize) * Math.hypot(matrix.a, matrix.b);
    const range = document.createRange();
    range.selectNodeContents(walker.currentNode);
    for (const { left, right, top, bottom, width, height } of range.getClientRects()) {
      if (size < LEAST_TEXT - 0.01) faults.push(`small: ${name(element)} is ${size.toFixed(1)} px`);
      const turned = Math.abs(matrix.b) > Math.abs(matrix.a);
      const [dx, dy] = turned ? [(width - size) / 2, 0] : [0, (height - size) / 2];
      lines.push({ element, left: left + dx, right: right - dx, top: top + dy, bottom: bottom - dy });
    }
  }
  for (const cell of all("td.done")) {
    const { content, fontSize } = getComputedStyle(cell, "::after");
    if (content.length > 2 && content !== "none" && parseFloat(fontSize) < LEAST_TEXT) {
      faults.push(`small: ${content} is ${fontSize}`);
    }
  }

  const page = { left: 0, top: 0, right: document.documentElement.clientWidth, bottom: Infinity };
  for (const line of lines) {
    const frames = [page];
    for (let outer = line.element; outer !== document.body; outer = outer.parentElement) {
      const clips = getComputedStyle(outer).overflow !== "visible";
      if (clips || outer.matches("td, th, button, .card")) frames.push(box(outer));
    }
    if (!frames.every((frame) => within(line, frame))) faults.push(`cut off: ${name(line.element)}`);
  }

  lines.sort((a, b) => a.top - b.top);
  lines.forEach((line, index) => {
    for (let next = index + 1; lines[next]?.top < line.bottom; next++) {
      if (meet(line, lines[next])) faults.push(`overlap: ${name(line.element)}, ${name(lines[next].element)}`);
    }
  });

  for (const cell of all("#buffers td")) {
    const stripes = new Set(cell.style.backgroundImage.match(/[\d.]+%/g)).size - 1;
    if (stripes > 0 && box(cell).width / stripes < LEAST_STRIPE) faults.push("thin: the stripes of a cell");
  }

  // An arrow touches only the ranks at its ends.
  const ranks = all(".node circle").map((rank) => [rank, box(rank)]);
  for (const shaft of all(".arrow .shaft")) {
    const [length, matrix] = [shaft.getTotalLength(), shaft.getScreenCTM()];
    const points = Array.from({ length: 41 }, (_, step) =>
      shaft.getPointAtLength((length * step) / 40).matrixTransform(matrix),
    );
    for (const [rank, { x, y, width }] of ranks) {
      if (points.some((point) => Math.hypot(point.x - x - width / 2, point.y - y - width / 2) < width / 2 - SLACK)) {
        faults.push(`crossed: an arrow passes through rank ${rank.parentElement.textContent}`);
      }
    }
  }
  return [...new Set(faults)];
})();

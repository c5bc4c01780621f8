// What all of the page's scripts use. Strings from the data only ever become text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const steps = data.steps; // null if there are too many ranks to draw, or no schedule

const find = (selector) => document.querySelector(selector);

function add(parent, tag, attributes = {}, text = "") {
  const child =
    tag === "svg" || parent instanceof SVGElement
      ? document.createElementNS("http://www.w3.org/2000/svg", tag)
      : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

// Neighbours differ in lightness as well as in hue, so they stay apart without colour vision.
function colour(rank) {
  const hue = 25 + (330 * rank) / Math.max(steps.size, 4);
  return `oklch(${rank % 2 ? 0.84 : 0.72} 0.14 ${hue})`;
}

const rounded = (number) => Number(number.toPrecision(3));
const typeset = (text) => text.replaceAll(" x ", " × ").replaceAll(/(\d) us\b/g, "$1 µs");

const clamp = (least, value, most) => Math.max(least, Math.min(value, most));
const allRanks = () => [...Array(steps.size).keys()];

// Nothing on the page is scaled to fit. It is laid out in pixels, by how wide its text really is.
const ruler = document.createElement("canvas").getContext("2d");
function textWidth(text, pixels, weight = 400) {
  ruler.font = `${weight} ${pixels}px ${getComputedStyle(document.body).fontFamily}`;
  return Math.ceil(ruler.measureText(text).width);
}

"use strict";
// Prompts and completions are anyone's text: they reach the page as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Line breaks, control characters and the marks that reorder a line, made visible.
const visible = (text) =>
  text.replace(/[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (mark) =>
    mark === "\n" ? "↵" : `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
const signed = (value) => (value >= 0 ? "+" : "") + value.toFixed(2);

// Critics differ in scale, so the tint runs between the 2nd and 98th percentiles of this report's values.
const everyValue = Float64Array.from(data.prompts.flatMap((prompt) => prompt.samples.flatMap((sample) => sample.values ?? []))).sort();
const [low, high] = [0.02, 0.98].map((share) => everyValue[Math.floor(share * everyValue.length)]);

function tinted(element, value) {
  const side = Math.max(-1, Math.min(1, (2 * value - low - high) / (high - low || 1)));
  element.style.backgroundColor = `rgba(${side < 0 ? "230, 115, 15" : "45, 130, 210"}, ${(0.52 * Math.abs(side)).toFixed(2)})`;
  return element;
}

// A disabled button would drop the keyboard's focus, so one with nothing to do is only marked.
function enable(button, action) {
  button.ariaDisabled = String(!action);
  button.onclick = action || null;
}

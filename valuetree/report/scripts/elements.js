"use strict";
// Prompts and completions are anyone's text: they reach the page as text nodes, never as markup.

const $ = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Line breaks, control characters and the marks that reorder a line, made visible.
function visible(text) {
  return text.replace(/[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (mark) => {
    const code = mark.charCodeAt(0).toString(16).padStart(4, "0");
    return mark === "\n" ? "↵" : `\\u${code}`;
  });
}

const signed = (value) => (value >= 0 ? "+" : "") + value.toFixed(2);

function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  if (share < 1 && share >= 0.995) return ">99%";
  return `${Math.round(100 * share)}%`;
}

// From orange at -1, through clear at 0, to blue at 1.
function tint(element, strength) {
  const colour = strength < 0 ? "230, 115, 15" : "45, 130, 210";
  const opacity = 0.52 * Math.min(1, Math.abs(strength));
  element.style.backgroundColor = `rgba(${colour}, ${opacity.toFixed(2)})`;
  return element;
}

// A disabled button would drop the keyboard's focus, so one with nothing to do is only marked.
function enable(button, action) {
  button.ariaDisabled = String(!action);
  button.onclick = action || null;
}

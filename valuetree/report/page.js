"use strict";
// Prompts and completions are anyone's text: they reach the page as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const PROMPTS_A_PAGE = 5;
const SAMPLES_AT_FIRST = 4;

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

// Completions, a page at a time.

let matching = data.prompts;
let page = 0;

function completion(prompt, sample) {
  const tokens = sample.pieces.map((piece, position) => {
    const token = make("span", { className: "token" }, visible(piece));
    if (sample.values) {
      tinted(token, sample.values[position + 1]).title = `value ${signed(sample.values[position + 1])}`;
    }
    if (sample.trees) {
      const open = () => explore(prompt, sample, position);
      Object.assign(token, { className: "token searched", role: "button", tabIndex: 0, onclick: open });
      token.onkeyup = (event) => event.key === "Enter" && token.dataset.pressed && open();
      token.onkeydown = () => (token.dataset.pressed = "yes");
      token.onblur = () => delete token.dataset.pressed;
    }
    return token;
  });
  const reward = sample.reward === undefined ? "" : make("small", {}, ` reward\u00a0${sample.reward.toFixed(2)}`);
  return make("p", { className: "text" }, ...tokens, reward);
}

function column(prompt, name, samples) {
  const shown = samples.slice(0, SAMPLES_AT_FIRST).map((sample) => completion(prompt, sample));
  if (samples.length > shown.length) {
    const more = make("button", {}, `${samples.length - SAMPLES_AT_FIRST} more`);
    more.onclick = () => more.replaceWith(...samples.slice(SAMPLES_AT_FIRST).map((sample) => completion(prompt, sample)));
    shown.push(more);
  }
  return make("div", {}, make("h3", {}, name), ...shown);
}

function showPage(number) {
  const pages = Math.max(1, Math.ceil(matching.length / PROMPTS_A_PAGE));
  page = number;
  $("page").textContent = `${page + 1} of ${pages}`;
  $("previous").disabled = page === 0;
  $("next").disabled = page === pages - 1;
  $("prompts").replaceChildren(...matching.slice(page * PROMPTS_A_PAGE, (page + 1) * PROMPTS_A_PAGE).map((prompt) => {
    const columns = data.methods
      .map((name, method) => [name, prompt.samples.filter((sample) => sample.method === method)])
      .filter(([, samples]) => samples.length)
      .map(([name, samples]) => column(prompt, name, samples));
    return make("article", { className: "prompt" },
      make("p", { className: "text" }, visible(prompt.text)), make("div", { className: "methods" }, ...columns));
  }));
}

$("previous").onclick = () => showPage(page - 1);
$("next").onclick = () => showPage(page + 1);
$("filter").oninput = () => {
  const words = $("filter").value.toLowerCase();
  matching = data.prompts.filter((prompt) => {
    prompt.all ??= [prompt.text, ...prompt.samples.map((sample) => sample.pieces.join(""))].join("\n").toLowerCase();
    return prompt.all.includes(words);
  });
  showPage(0);
};

// The tree explorer.

const byVisits = (nodes) => [...nodes].sort((one, other) => other.visits - one.visits || other.q - one.q);

function expectedLine(node) {
  return node.children.length ? [node, ...expectedLine(byVisits(node.children)[0])] : [node];
}

function treeRows(node, depth, view) {
  return byVisits(node.children).flatMap((child) => {
    const open = view.open.has(child);
    const toggle = make("button", { disabled: !child.children.length }, child.children.length ? (open ? "▾" : "▸") : "");
    toggle.ariaLabel = open ? "Collapse" : "Expand";
    toggle.onclick = () => {
      view.open[open ? "delete" : "add"](child);
      view.draw();
    };
    const name = make("td", {}, toggle, make("code", {}, visible(child.text).replace(/^ /, "␣")));
    name.style.paddingLeft = `${Math.min(depth, 8) * 16}px`;
    if (child === view.line[0]) name.append(make("span", { className: "badge chosen" }, "chosen"));
    if (child === view.favourite) name.append(make("span", { className: "badge" }, "policy's favourite"));
    const visits = make("td", { className: "visits" }, child.visits);
    visits.style.setProperty("--share", `${(100 * child.visits) / view.simulations}%`);
    const q = make("td", {}, signed(child.q));
    const row = make("tr", { className: view.line.includes(child) ? "line" : child.visits ? "" : "unvisited" },
      name, make("td", {}, child.prior.toFixed(3)), visits, child.visits ? tinted(q, child.q) : q);
    return [row, ...(open ? treeRows(child, depth + 1, view) : [])];
  });
}

function explore(prompt, sample, position) {
  const tree = sample.trees[position];
  const line = expectedLine(tree.children.find((child) => child.token === sample.tokens[position]));
  const [chosen, favourite] = [line[0], tree.children[0]];
  const view = { line, favourite, simulations: tree.visits - 1, open: new Set(line) };
  view.draw = () => $("tree").tBodies[0].replaceChildren(...treeRows(tree, 0, view));
  view.draw();
  $("explorer-title").textContent = `${data.methods[sample.method]}: token ${position + 1} of ${sample.trees.length}`;
  $("context").replaceChildren(
    visible(prompt.text.slice(-300)),
    ...sample.pieces.slice(0, position).map((piece, at) => tinted(make("span", {}, visible(piece)), sample.values[at + 1])),
    make("strong", { className: "current" }, visible(chosen.text)),
    make("span", { className: "expected" }, visible(line.slice(1).map((node) => node.text).join(""))),
  );
  const described = (node) => `“${visible(node.text.replace(/^ /, ""))}” (Q ${signed(node.q)}, ${node.visits} of ${view.simulations} visits)`;
  $("verdict").textContent = (chosen === favourite
    ? `Search kept the policy's favourite, ${described(chosen)}.`
    : `The policy's favourite was ${described(favourite)}; search chose ${described(chosen)}.`)
    + (line.length > 1 ? " The line that it expected next is in italics above, and in bold below." : "");
  for (const [id, target] of [["earlier", position - 1], ["later", position + 1]]) {
    Object.assign($(id), { disabled: !sample.trees[target], onclick: () => explore(prompt, sample, target) });
  }
  if (!$("explorer").open) $("explorer").showModal();
}

$("close").onclick = () => $("explorer").close();

// The page.

showPage(0);
if (!data.prompts.length) $("completions").remove();
const plots = [];
for (const [title, charts] of Object.entries(data.sections)) {
  const figures = charts.map((chart) => {
    plots.push([make("div", { className: "plot" }), chart]);
    return make("figure", {}, make("figcaption", {}, chart.title), plots.at(-1)[0]);
  });
  const section = make("section", {}, make("h2", {}, title), make("div", { className: "charts" }, ...figures));
  document.querySelector("main").insertBefore(section, $("completions"));
}
document.querySelectorAll("section").forEach((section, number) => {
  section.id ||= `section-${number}`;
  $("contents").append(make("a", { href: `#${section.id}` }, section.querySelector("h2").textContent));
});
for (const [element, chart] of plots) {
  Plotly.newPlot(element, chart.data, chart.layout, { responsive: true, displayModeBar: false });
}

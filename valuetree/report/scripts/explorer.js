// The choice behind one token: the tree of mcts, or the terms that guided added.

const DEEPEST_INDENT = 8;
const PROMPT_CHARACTERS = 300;
const NATS_AT_FULL_TINT = 2;

// Only the first level has chances, and only mcts has visits.
function byChance(nodes) {
  const order = (one, other) =>
    other.chance - one.chance || other.visits - one.visits || other.q - one.q || 0;
  return [...nodes].sort(order);
}

function expectedLine(node) {
  return node.children.length ? [node, ...expectedLine(byChance(node.children)[0])] : [node];
}

function headingsOf(child) {
  if ("visits" in child) return ["prior", "visits", "Q"];
  const start = "unsteered" in child ? "unsteered" : "prior";
  return [start, ...Object.keys(child.terms), ...("goal_chance" in child ? ["P(goal)"] : [])];
}

function figures(child) {
  const cell = (text) => make("td", {}, text);
  const prior = cell(child.prior.toFixed(3));
  if ("visits" in child) {
    const q = child.visits ? tinted(cell(signed(child.q)), child.q) : cell("");
    return [prior, cell(child.visits), q];
  }
  return [
    "unsteered" in child ? cell(percent(child.unsteered)) : prior,
    ...Object.values(child.terms).map((nats) => tint(cell(signed(nats)), nats / NATS_AT_FULL_TINT)),
    ...("goal_chance" in child ? [cell(percent(child.goal_chance))] : []),
  ];
}

function toggleFor(child, view) {
  if (!child.children.length) return make("span", { className: "toggle" });
  const open = view.open.has(child);
  const toggle = make("button", { className: "toggle" }, open ? "▾" : "▸");
  toggle.ariaLabel = "What search tried next";
  toggle.ariaExpanded = open;
  view.toggles.set(child, toggle);
  toggle.onclick = () => {
    if (open) view.open.delete(child);
    else view.open.add(child);
    view.draw();
    view.toggles.get(child).focus();
  };
  return toggle;
}

function treeRow(child, depth, view) {
  const badge = (className, text) => make("span", { className }, text);
  const text = make("code", {}, visible(child.text).replace(/^ /, "␣"));
  const name = make("td", {}, toggleFor(child, view), text);
  name.style.setProperty("--depth", Math.min(depth, DEEPEST_INDENT));
  if (child === view.line[0]) name.append(badge("badge chosen", "chosen"));
  if (child === view.favourite) name.append(badge("badge", "policy's favourite"));
  const chance = make("td", { className: "chance" }, depth ? "" : percent(child.chance));
  chance.style.setProperty("--share", `${100 * (child.chance ?? 0)}%`);
  const row = make("tr", {}, name, ...figures(child), chance);
  if (view.line.includes(child)) row.className = "line";
  else if (child.visits === 0) row.className = "unvisited";
  return row;
}

function treeRows(node, depth, view) {
  return byChance(node.children).flatMap((child) => {
    const below = view.open.has(child) ? treeRows(child, depth + 1, view) : [];
    return [treeRow(child, depth, view), ...below];
  });
}

function showContext(prompt, sample, position, [chosen, ...expected]) {
  const written = sample.pieces
    .slice(0, position)
    .map((piece, at) => tinted(make("span", {}, visible(piece)), sample.values[at + 1]));
  $("context").replaceChildren(
    visible(prompt.text.slice(-PROMPT_CHARACTERS)),
    ...written,
    make("strong", { className: "current" }, visible(chosen.text)),
    make("span", { className: "expected" }, visible(expected.map((node) => node.text).join(""))),
  );
}

function verdictOf({ line, favourite }) {
  const quoted = (node) => `“${visible(node.text.replace(/^ /, ""))}”`;
  const chosen = line[0];
  const sentences = [`${quoted(chosen)} was drawn, with a chance of ${percent(chosen.chance)}.`];
  if (chosen === favourite) {
    sentences.push("It is the policy's favourite.");
  } else {
    const chance = percent(favourite.chance);
    sentences.push(`The policy's favourite, ${quoted(favourite)}, had ${chance}.`);
  }
  if (line.length > 1) {
    sentences.push("What search expected next is in italics above, and in bold below.");
  }
  return sentences.join(" ");
}

function explore(prompt, sample, position) {
  const tree = sample.trees[position];
  const chosen = tree.children.find((child) => child.token === sample.tokens[position]);
  const line = expectedLine(chosen);
  const view = {
    line,
    favourite: tree.children[0],
    open: new Set(line),
    toggles: new Map(),
    draw: () => $("tree").tBodies[0].replaceChildren(...treeRows(tree, 0, view)),
  };
  view.draw();

  const headings = ["token", ...headingsOf(chosen), "chance"];
  $("tree").classList.toggle("with-goal", "goal_chance" in chosen);
  const cells = headings.map((heading) => make("th", { scope: "col" }, heading));
  $("tree").tHead.rows[0].replaceChildren(...cells);
  const method = data.methods[sample.method].name;
  $("explorer-title").textContent = `${method}: token ${position + 1} of ${sample.trees.length}`;
  showContext(prompt, sample, position, line);
  $("verdict").textContent = verdictOf(view);

  const stepTo = (target) => sample.trees[target] && (() => explore(prompt, sample, target));
  showSteering(sample, position, stepTo);
  enable($("earlier"), stepTo(position - 1));
  enable($("later"), stepTo(position + 1));
  if (!$("explorer").open) $("explorer").showModal();
  else if (!$("explorer").contains(document.activeElement)) $("later").focus();
}

$("close").onclick = () => $("explorer").close();
$("explorer").onkeydown = (event) => {
  if (event.key === "ArrowLeft") $("earlier").click();
  if (event.key === "ArrowRight") $("later").click();
};

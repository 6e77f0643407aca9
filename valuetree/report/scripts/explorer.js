// The choice behind one token: the tree of mcts, or the advantages of guided.

const byChance = (nodes) => [...nodes].sort((one, other) => other.chance - one.chance || other.visits - one.visits || other.q - one.q || 0);
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);

function expectedLine(node) {
  return node.children.length ? [node, ...expectedLine(byChance(node.children)[0])] : [node];
}

function figures(child, view) {
  if (!view.searched) return [tinted(make("td", {}, signed(child.advantage)), child.value)];
  return [make("td", {}, child.visits), child.visits ? tinted(make("td", {}, signed(child.q)), child.q) : make("td", {})];
}

function treeRows(node, depth, view) {
  return byChance(node.children).flatMap((child) => {
    const open = view.open.has(child);
    const toggle = make(child.children.length ? "button" : "span", { className: "toggle" });
    if (child.children.length) {
      Object.assign(toggle, { textContent: open ? "▾" : "▸", ariaLabel: "What search tried next", ariaExpanded: open });
      view.toggles.set(child, toggle);
      toggle.onclick = () => {
        view.open[open ? "delete" : "add"](child);
        view.draw();
        view.toggles.get(child).focus();
      };
    }
    const name = make("td", {}, toggle, make("code", {}, visible(child.text).replace(/^ /, "␣")));
    name.style.paddingLeft = `${Math.min(depth, 8) * 16}px`;
    if (child === view.line[0]) name.append(make("span", { className: "badge chosen" }, "chosen"));
    if (child === view.favourite) name.append(make("span", { className: "badge" }, "policy's favourite"));
    const chance = make("td", { className: "chance" }, depth ? "" : percent(child.chance));
    chance.style.setProperty("--share", `${100 * (child.chance ?? 0)}%`);
    const row = make("tr", { className: view.line.includes(child) ? "line" : child.visits === 0 ? "unvisited" : "" },
      name, make("td", {}, child.prior.toFixed(3)), ...figures(child, view), chance);
    return [row, ...(open ? treeRows(child, depth + 1, view) : [])];
  });
}

function explore(prompt, sample, position) {
  const tree = sample.trees[position];
  const line = expectedLine(tree.children.find((child) => child.token === sample.tokens[position]));
  const [chosen, favourite, searched] = [line[0], tree.children[0], "visits" in tree];
  const view = { line, favourite, searched, open: new Set(line), toggles: new Map() };
  view.draw = () => $("tree").tBodies[0].replaceChildren(...treeRows(tree, 0, view));
  view.draw();
  const headings = ["token", "prior", ...(searched ? ["visits", "Q"] : ["advantage"]), "chance"];
  $("tree").tHead.rows[0].replaceChildren(...headings.map((heading) => make("th", { scope: "col" }, heading)));
  $("explorer-title").textContent = `${data.methods[sample.method].name}: token ${position + 1} of ${sample.trees.length}`;
  $("context").replaceChildren(
    visible(prompt.text.slice(-300)),
    ...sample.pieces.slice(0, position).map((piece, at) => tinted(make("span", {}, visible(piece)), sample.values[at + 1])),
    make("strong", { className: "current" }, visible(chosen.text)),
    make("span", { className: "expected" }, visible(line.slice(1).map((node) => node.text).join(""))),
  );
  const quoted = (node) => `“${visible(node.text.replace(/^ /, ""))}”`;
  $("verdict").textContent = `${quoted(chosen)} was drawn, with a chance of ${percent(chosen.chance)}. `
    + (chosen === favourite ? "It is the policy's favourite." : `The policy's favourite, ${quoted(favourite)}, had ${percent(favourite.chance)}.`)
    + (line.length > 1 ? " What search expected next is in italics above, and in bold below." : "");
  $("rule").textContent = searched
    ? "The token is drawn at random, with chances that grow with the visits, so a less visited one can win. The prior is the policy's probability at the prior temperature, and Q the mean value that search found below a token."
    : "The token is drawn at random, in proportion to prior × exp(strength × advantage). The prior is the policy's probability, and the advantage is what the critic expects the token to add to the value.";
  for (const [id, target] of [["earlier", position - 1], ["later", position + 1]]) {
    enable($(id), sample.trees[target] && (() => explore(prompt, sample, target)));
  }
  if (!$("explorer").open) $("explorer").showModal();
  else if (!$("explorer").contains(document.activeElement)) $("later").focus();
}

$("close").onclick = () => $("explorer").close();
$("explorer").onkeydown = (event) => $({ ArrowLeft: "earlier", ArrowRight: "later" }[event.key])?.click();

// What the explorer says of a method: its rule, its settings, and how hard guided was steering.

const SEARCH_RULE =
  "The token is drawn at random, in proportion to visits^(1 / visit temperature), so a less " +
  "visited one can win. The prior is the policy's probability at the prior temperature, and Q " +
  "the mean value that search found below a token.";
const TERMS_RULE =
  "The token is drawn at random. Steering adds the tinted terms, in nats, to its unsteered " +
  "log-probability, so chance = unsteered × exp(their sum / temperature), before top_p or min_p. " +
  "Each term is shown against the other candidates: a positive one raised the token's chance.";
const EASING_RULE =
  " The goal term favours tokens that raise P(goal), the chance of meeting the goal if the text " +
  "then goes on unsteered. That term, and any proxy's, fades once the chance passes the " +
  "confidence. The critic term is for the reward's other parts, which always count.";
const NO_TERMS_RULE =
  "This file does not record the terms that steering added. The prior includes any proxy's term, " +
  "and the advantage is what the critic expected the token to add to the value.";

function ruleOf(tree) {
  if ("visits" in tree) return SEARCH_RULE;
  if (!("unsteered" in tree.children[0])) return NO_TERMS_RULE;
  return "goal_chance" in tree ? TERMS_RULE + EASING_RULE : TERMS_RULE;
}

// Several proxies have a value each.
function rounded(value) {
  if (typeof value === "number") return String(Number(value.toPrecision(3)));
  return Object.entries(value).map(([name, own]) => `${name}=${rounded(own)}`).join(" ");
}

function settingsUsed(settings, tree) {
  if ("visits" in tree) {
    return {
      simulations: settings.simulations,
      c_puct: settings.c_puct,
      "prior temperature": settings.prior_temperature,
      "visit temperature at this token": tree.visit_temperature,
    };
  }
  return {
    strength: settings.strength,
    temperature: settings.temperature,
    confidence: settings.confidence,
    "proxy strength": settings.proxy_strength || null,
    top_p: settings.top_p < 1 ? settings.top_p : null,
    min_p: settings.min_p || null,
  };
}

function pushOf(tree) {
  if (!("moved" in tree)) return "This file does not record how hard each token was steered.";
  const moved = `Steering moved ${percent(tree.moved)} of the probability here`;
  const sentences = [`${moved}; the bars show that for each token.`];
  if ("goal_chance" in tree) {
    sentences.unshift(
      `The critic put the chance of the goal at ${percent(tree.goal_chance)},`,
      `so it steered towards the goal at ${percent(tree.strength_share)} of its strength.`,
    );
  }
  return sentences.join(" ");
}

function pushBar(piece, moved, isCurrent, open) {
  const bar = make("button", { onclick: open, tabIndex: -1 }, visible(piece));
  bar.title = `${percent(moved)} of the probability moved`;
  bar.ariaCurrent = String(isCurrent);
  bar.style.setProperty("--share", `${100 * moved}%`);
  return bar;
}

function showSteering({ settings, trees, pieces }, position, stepTo) {
  const tree = trees[position];
  const used = Object.entries(settingsUsed(settings, tree))
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `${name} ${rounded(value)}`);
  $("used").textContent = `Settings: ${used.join(", ")}.`;
  $("rule").textContent = ruleOf(tree);
  $("steering").hidden = "visits" in tree;
  $("push").textContent = pushOf(tree);
  const bars = ("moved" in tree ? trees : []).map(({ moved }, at) =>
    pushBar(pieces[at], moved, at === position, stepTo(at)),
  );
  $("pushes").replaceChildren(...bars);
}

// What the explorer says of a method: its rule, its settings, and how hard guided was steering.

const SEARCH_RULE =
  "The token is drawn at random, in proportion to visits^(1 / visit temperature), so a less " +
  "visited one can win. The prior is the policy's probability at the prior temperature, and Q " +
  "the mean value that search found below a token.";
const PRIOR_AND_ADVANTAGE =
  "The prior is the policy's probability, with the proxy's term if there is a proxy. The " +
  "advantage is what the critic expects the token to add to the value.";
const LINEAR_RULE =
  "The token is drawn at random, in proportion to prior × exp(strength × advantage), after which " +
  `the temperature applies. ${PRIOR_AND_ADVANTAGE}`;
const EASING_RULE =
  "The token is drawn at random, with the prior tilted towards tokens that raise the chance of " +
  "meeting the goal if the text then goes on unsteered (the goal column). That tilt, and any " +
  "proxy's, fades once the chance passes the confidence. The reward's other parts always count. " +
  PRIOR_AND_ADVANTAGE;

const rounded = (value) => String(Number(value.toPrecision(3)));

// A file from before guided had a temperature was sampled at 1.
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
    temperature: settings.temperature ?? 1,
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
  const isSearched = "visits" in tree;
  const guidedRule = settings.confidence ? EASING_RULE : LINEAR_RULE;
  $("rule").textContent = isSearched ? SEARCH_RULE : guidedRule;
  $("steering").hidden = isSearched;
  $("push").textContent = pushOf(tree);
  const bars = ("moved" in tree ? trees : []).map(({ moved }, at) =>
    pushBar(pieces[at], moved, at === position, stepTo(at)),
  );
  $("pushes").replaceChildren(...bars);
}

// Completions, a page at a time.

const PROMPTS_A_PAGE = 5;
const SAMPLES_AT_FIRST = 4;
const OUTCOMES = {
  "": () => true,
  met: (sample) => sample.met,
  failed: (sample) => sample.met === false,
  trees: (sample) => sample.trees,
};
let matching = [];
let terms = [];

// The pieces of a text as lists of nodes, with the found words marked wherever they fall.
function marked(pieces) {
  const whole = pieces.join("");
  const found = new Uint8Array(whole.length);
  for (const term of terms) {
    for (const match of whole.matchAll(term)) {
      found.fill(1, match.index, match.index + match[0].length);
    }
  }
  let start = 0;
  return pieces.map((piece) => {
    const nodes = [];
    const end = start + piece.length;
    while (start < end) {
      const change = found.subarray(start, end).indexOf(1 - found[start]);
      const text = whole.slice(start, change < 0 ? end : start + change);
      nodes.push(found[start] ? make("mark", {}, visible(text)) : visible(text));
      start += text.length;
    }
    return nodes;
  });
}

function makeExplorable(token, open) {
  token.classList.add("searched");
  Object.assign(token, { role: "button", tabIndex: 0, onclick: open });
  token.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    open();
  };
}

function completion(prompt, sample) {
  const tokens = marked(sample.pieces).map((nodes, position) => {
    const token = make("span", { className: "token" }, ...nodes);
    if (sample.values) {
      const value = sample.values[position + 1];
      tinted(token, value);
      token.title = `normalised value ${signed(value)}`;
    }
    if (sample.trees) makeExplorable(token, () => explore(prompt, sample, position));
    return token;
  });
  const paragraph = make("p", { className: "text" }, ...tokens);
  if (sample.reward !== undefined) {
    paragraph.append(make("small", {}, ` reward\u00a0${sample.reward.toFixed(2)}`));
  }
  if (sample.met === false) paragraph.append(make("span", { className: "badge failed" }, "failed"));
  return paragraph;
}

function column(prompt, method, samples) {
  const shown = samples.slice(0, SAMPLES_AT_FIRST).map((sample) => completion(prompt, sample));
  if (samples.length > shown.length) {
    const more = make("button", {}, `${samples.length - SAMPLES_AT_FIRST} more`);
    more.onclick = () => {
      const rest = samples.slice(SAMPLES_AT_FIRST).map((sample) => completion(prompt, sample));
      more.replaceWith(...rest);
      Object.assign(rest[0], { tabIndex: -1 }).focus();
    };
    shown.push(more);
  }
  const swatch = make("i", { className: "swatch" });
  swatch.style.background = method.colour;
  return make("div", {}, make("h3", {}, swatch, method.name), ...shown);
}

function article(prompt) {
  const columns = data.methods.flatMap((method, number) => {
    const samples = prompt.samples.filter((sample) => sample.method === number);
    return samples.length ? [column(prompt, method, samples)] : [];
  });
  const text = make("p", { className: "text" }, ...marked([prompt.text])[0]);
  const methods = make("div", { className: "methods" }, ...columns);
  return make("article", { className: "prompt" }, text, methods);
}

function showPage(wanted) {
  const pages = Math.max(1, Math.ceil(matching.length / PROMPTS_A_PAGE));
  const page = Math.min(wanted, pages - 1);
  $("page").textContent = `page ${page + 1} of ${pages}`;
  enable($("previous"), page > 0 && (() => turnTo(page - 1)));
  enable($("next"), page < pages - 1 && (() => turnTo(page + 1)));
  const shown = matching.slice(page * PROMPTS_A_PAGE, (page + 1) * PROMPTS_A_PAGE);
  $("prompts").replaceChildren(...shown.map(article));
}

function turnTo(page) {
  remember({ page });
  showPage(page);
  if ($("count").getBoundingClientRect().top < 0) $("count").scrollIntoView();
}

// A pattern for each word, and for each phrase in quotation marks. Phones and word processors
// curl quotation marks and apostrophes, so any kind stands for any other.
function termsOf(query) {
  const straight = query.replace(/[“”„‟«»]/g, '"');
  const words = [...straight.matchAll(/"([^"]+)"|[^\s"]+/g)].map((match) => match[1] ?? match[0]);
  return words.map((word) => {
    const escaped = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    return new RegExp(escaped.replace(/['‘’]/g, "['‘’]").replace(/\s/g, "\\s"), "gi");
  });
}

function showCount() {
  const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const samples = matching.reduce((sum, prompt) => sum + prompt.samples.length, 0);
  const prompts = `${matching.length} of ${counted(data.prompts.length, "prompt")}`;
  const verb = matching.length === 1 ? "matches" : "match";
  $("count").textContent = `${prompts} ${verb}, with ${counted(samples, "completion")}.`;
}

// Samples with no reward come last, whichever way the others are sorted.
function byReward(sign) {
  return (one, other) => {
    const unscored = (one.reward === undefined) - (other.reward === undefined);
    return unscored || sign * (one.reward - other.reward) || 0;
  };
}

// A sample matches if every term is in it or in its prompt.
function select(page) {
  terms = termsOf($("filter").value);
  const method = $("method").value;
  const hasOutcome = OUTCOMES[$("outcome").value];
  const sign = Number($("order").value);
  const order = byReward(sign);
  matching = data.prompts.flatMap(({ text, samples }) => {
    const lacking = terms.filter((term) => text.search(term) < 0);
    const kept = samples
      .filter((sample) => !method || sample.method === Number(method))
      .filter(hasOutcome)
      .filter((sample) => lacking.every((term) => sample.pieces.join("").search(term) >= 0));
    if (sign) kept.sort(order);
    return kept.length ? [{ text, samples: kept }] : [];
  });
  if (sign) matching.sort((one, other) => order(one.samples[0], other.samples[0]));
  showCount();
  showPage(page);
}

data.methods.forEach((method, value) => $("method").append(make("option", { value }, method.name)));
for (const id of ["filter", "method", "outcome", "order"]) {
  if (id in place) $(id).value = place[id];
  $(id).oninput = () => {
    select(0);
    remember({ [id]: $(id).value, page: 0 });
  };
}
const recorded = data.prompts.filter((prompt) => prompt.samples.some(OUTCOMES.trees)).length;
$("recorded").textContent = recorded
  ? `The choice behind each token was recorded for the first ${recorded} prompt(s) (--trees). ` +
    "Click an underlined token, or press Enter on it."
  : "No search was recorded.";
select(place.page);

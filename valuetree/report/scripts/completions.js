// Completions, a page at a time.

const PROMPTS_A_PAGE = 5;
const SAMPLES_AT_FIRST = 4;
const OUTCOMES = { "": () => true, met: (sample) => sample.met, failed: (sample) => sample.met === false, trees: (sample) => sample.trees };
let matching = [];
let terms = [];

// The pieces of a text as lists of nodes, with the found words marked wherever they fall.
function marked(pieces) {
  const whole = pieces.join("");
  const found = new Uint8Array(whole.length);
  for (const term of terms) {
    for (const match of whole.matchAll(term)) found.fill(1, match.index, match.index + match[0].length);
  }
  let start = 0;
  return pieces.map((piece) => {
    const nodes = [];
    for (const end = start + piece.length; start < end;) {
      const change = found.subarray(start, end).indexOf(1 - found[start]);
      const text = whole.slice(start, change < 0 ? end : start + change);
      nodes.push(found[start] ? make("mark", {}, visible(text)) : visible(text));
      start += text.length;
    }
    return nodes;
  });
}

function completion(prompt, sample) {
  const tokens = marked(sample.pieces).map((nodes, position) => {
    const token = make("span", { className: "token" }, ...nodes);
    if (sample.values) {
      tinted(token, sample.values[position + 1]).title = `value ${signed(sample.values[position + 1])}`;
    }
    if (sample.trees) {
      const open = () => explore(prompt, sample, position);
      Object.assign(token, { className: "token searched", role: "button", tabIndex: 0, onclick: open });
      token.onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        open();
      };
    }
    return token;
  });
  const reward = sample.reward === undefined ? "" : make("small", {}, ` reward\u00a0${sample.reward.toFixed(2)}`);
  const failed = sample.met === false ? make("span", { className: "badge failed" }, "failed") : "";
  return make("p", { className: "text" }, ...tokens, reward, failed);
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

function showPage(page) {
  const pages = Math.max(1, Math.ceil(matching.length / PROMPTS_A_PAGE));
  $("page").textContent = matching.length ? `${page + 1} of ${pages}` : "nothing matches";
  enable($("previous"), page > 0 && (() => showPage(page - 1)));
  enable($("next"), page < pages - 1 && (() => showPage(page + 1)));
  $("prompts").replaceChildren(...matching.slice(page * PROMPTS_A_PAGE, (page + 1) * PROMPTS_A_PAGE).map((prompt) => {
    const columns = data.methods
      .map((method, number) => [method, prompt.samples.filter((sample) => sample.method === number)])
      .filter(([, samples]) => samples.length)
      .map(([method, samples]) => column(prompt, method, samples));
    return make("article", { className: "prompt" },
      make("p", { className: "text" }, ...marked([prompt.text])[0]), make("div", { className: "methods" }, ...columns));
  }));
}

// A sample matches if every word, or phrase in quotation marks, is in it or in its prompt.
function select() {
  terms = [...$("filter").value.matchAll(/"([^"]+)"|[^\s"]+/g)]
    .map((match) => new RegExp((match[1] ?? match[0]).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi"));
  const [method, outcome, sign] = [$("method").value, OUTCOMES[$("outcome").value], Number($("order").value)];
  const byReward = (one, other) => (one.reward === undefined) - (other.reward === undefined) || sign * (one.reward - other.reward) || 0;
  matching = data.prompts.map(({ text, samples }) => {
    const lacking = terms.filter((term) => text.search(term) < 0);
    const kept = samples.filter((sample) => (!method || sample.method === Number(method)) && outcome(sample)
      && lacking.every((term) => sample.pieces.join("").search(term) >= 0));
    return { text, samples: sign ? kept.sort(byReward) : kept };
  }).filter((prompt) => prompt.samples.length);
  if (sign) matching.sort((one, other) => byReward(one.samples[0], other.samples[0]));
  showPage(0);
}

$("method").append(...data.methods.map((method, number) => make("option", { value: number }, method.name)));
for (const id of ["filter", "method", "outcome", "order"]) $(id).oninput = select;
const recorded = data.prompts.filter((prompt) => prompt.samples.some((sample) => sample.trees)).length;
$("recorded").textContent = recorded
  ? `The choice behind each token was recorded for the first ${recorded} prompt(s) (--trees). Click an underlined token, or press Enter on it.`
  : "No search was recorded.";
select();

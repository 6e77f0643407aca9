// Two streams with one seed, so the plain and the steered text part only where steering moved one.

const FULL_TINT = Number(document.body.dataset.fullTint);
const HIGHEST_DIAL = 3;
const TEXT_TOKENS = 60; // A model with no chat template seldom ends a text by itself.

let card;
let running = new AbortController();

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { headers, ...options });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showProblem(error) {
  if (error?.name === "AbortError") return;
  $("problem").hidden = !error;
  $("problem").textContent = error?.message ?? "";
}

function slider(name, value) {
  const max = Math.max(HIGHEST_DIAL, value);
  const input = make("input", { type: "range", name, min: 0, max, step: 0.05, value });
  const output = make("output", { value });
  input.oninput = () => (output.value = input.value);
  input.onchange = () => $("prompt").value && $("ask").requestSubmit();
  return make("label", {}, make("span", {}, name || "dial"), input, output);
}

// A dial with no name is the critic's, where there is no proxy.
function dialled() {
  const dial = Object.fromEntries(
    [...$("dials").querySelectorAll("input")].map((input) => [input.name, input.valueAsNumber]),
  );
  return { dial: dial[""] ?? dial };
}

async function start() {
  [card] = (await (await call("v1/models")).json()).data;
  $("model").textContent = card.id;
  $("dials").replaceChildren(...Object.entries(card.dials).map((pair) => slider(...pair)));
  $("prompt").placeholder = card.chat ? "A message to the model" : "The start of a text";
  $("length").value = card.chat ? "" : TEXT_TOKENS;
  for (const id of ["ask", "answers", "legend"]) $(id).hidden = false;
  showProblem(null);
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
  throw new Error("The server broke off its answer.");
}

function token(text, logRatio) {
  const span = make("span", {}, text.split("\n").map(visible).join("\n"));
  if (logRatio === undefined) return span;
  span.title = `${signed(logRatio)} nats`;
  span.onclick = () => ($("reading").textContent = `“${visible(text)}”: ${span.title}.`);
  return tint(span, logRatio / FULL_TINT);
}

async function write(panel, own, signal) {
  const [note, text] = panel.querySelectorAll("small, .text");
  const content = $("prompt").value;
  const prompt = card.chat ? { messages: [{ role: "user", content }] } : { prompt: content };
  const limits = { seed: $("seed").valueAsNumber, max_tokens: $("length").valueAsNumber || null };
  const body = JSON.stringify({ ...prompt, ...limits, ...own, stream: true, return_kl: true });
  const path = card.chat ? "v1/chat/completions" : "v1/completions";
  const isSteered = panel.id === "steered";
  note.textContent = "";
  text.replaceChildren();
  for await (const choice of choices(await call(path, { method: "POST", body, signal }))) {
    if (signal.aborted) return;
    const logRatios = isSteered ? choice.log_ratios : [];
    text.append(...choice.tokens.map((piece, place) => token(piece, logRatios[place])));
    const notes = choice.finish_reason === "length" ? ["cut off"] : [];
    if (isSteered && "kl" in choice) {
      notes.unshift(`KL ${choice.kl_is_bound ? "at most " : ""}${choice.kl.toFixed(1)} nats`);
    }
    note.textContent = notes.join(", ");
  }
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  running.abort();
  const { signal } = (running = new AbortController());
  showProblem(null);
  $("reading").textContent = "";
  $("answers").ariaBusy = "true";
  await Promise.all([
    write($("plain"), { model: "unsteered" }, signal).catch(showProblem),
    write($("steered"), dialled(), signal).catch(showProblem),
  ]);
  if (signal === running.signal) $("answers").ariaBusy = "false";
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
};
$("stop").onclick = () => running.abort();
$("login").onsubmit = (event) => {
  event.preventDefault();
  start().catch(showProblem);
};
start().catch((error) => $("login").hidden && showProblem(error));

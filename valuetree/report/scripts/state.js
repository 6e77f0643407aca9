// The report's data, and the reader's place in it.

const data = JSON.parse($("data").textContent);

// Critics differ in scale, so the tint runs between the 2nd and 98th percentiles of these values.
const everySample = data.prompts.flatMap((prompt) => prompt.samples);
const everyValue = Float64Array.from(everySample.flatMap((sample) => sample.values ?? [])).sort();
const [low, high] = [0.02, 0.98].map((share) => everyValue[Math.floor(share * everyValue.length)]);
const tinted = (element, value) => tint(element, (2 * value - low - high) / (high - low || 1));

// The filters, the page and the table's order, which Back and a reload return to.
const place = { page: 0, ...history.state };

function remember(changes) {
  history.replaceState(Object.assign(place, changes), "");
}

addEventListener("hashchange", () => remember({}));

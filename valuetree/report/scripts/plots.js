// Drawing a chart, and keeping the names of its points clear of one another.

const LABEL_GAPS = [8, 22, 40, 64];
const DIRECTIONS = [[1, -1], [1, 1], [-1, -1], [-1, 1], [1, 0], [-1, 0], [0, -1], [0, 1]];

function overlap(one, other, margin = 0) {
  const width = Math.min(one.right, other.right) - Math.max(one.left, other.left);
  const height = Math.min(one.bottom, other.bottom) - Math.max(one.top, other.top);
  return Math.max(0, width + margin) * Math.max(0, height + margin);
}

// The boxes that a label of this size could take around a point, the nearest first.
function placesAround(point, { width, height }) {
  return LABEL_GAPS.flatMap((gap) =>
    DIRECTIONS.map(([across, down]) => {
      const ax = across * (gap + width / 2);
      const ay = down * (gap * (across ? 0.4 : 1) + height / 2);
      const left = point.x + (point.width - width) / 2 + ax;
      const top = point.y + (point.height - height) / 2 + ay;
      return { ax, ay, gap, box: new DOMRect(left, top, width, height) };
    }),
  );
}

// From the highest point down, each label takes the place in which it covers and strays least.
function placeLabels(plot) {
  const boxes = (selector, within = plot) =>
    [...within.querySelectorAll(selector)].map((element) => element.getBoundingClientRect());
  const [frame] = boxes(".nsewdrag");
  const taken = boxes(".scatterlayer .point");
  const bars = boxes(".errorbar path");
  const changes = {};
  const traces = [...plot.querySelectorAll(".scatterlayer .trace").entries()];
  const labels = plot.layout.annotations;
  traces.sort(([one], [other]) => labels[other].y - labels[one].y);
  traces.forEach(([number, trace]) => {
    const [size] = boxes(`.annotation[data-index="${number}"] .annotation-text-g`);
    const point = boxes(".point", trace).at(-1);
    if (!size || !point) return; // It is outside the range that the reader has zoomed to.
    const cost = ({ box, gap }) => {
      const covered = (others) => others.reduce((sum, other) => sum + overlap(box, other, 2), 0);
      const outside = box.width * box.height - overlap(box, frame);
      return 10 * (outside + covered(taken)) + covered(bars) + 4 * gap;
    };
    const [best] = placesAround(point, size).sort((one, other) => cost(one) - cost(other));
    taken.push(best.box);
    changes[`annotations[${number}].ax`] = best.ax;
    changes[`annotations[${number}].ay`] = best.ay;
  });
  return Plotly.relayout(plot, changes);
}

function labelOf({ name, x, y, line: { color } }) {
  const leader = { arrowcolor: color, arrowwidth: 1, arrowhead: 0, standoff: 6 };
  return { text: name, x: x.at(-1), y: y.at(-1), font: { color, size: 12 }, ...leader };
}

async function draw(plot, { data: traces, layout }) {
  // Plotly is most of the page, so the table and the texts do not wait for it to be parsed.
  if (!window.Plotly) document.head.append(make("script", {}, $("plotly").textContent));
  if (navigator.maxTouchPoints) {
    // A finger on a chart must scroll the page, so only a mouse may zoom.
    layout.dragmode = false;
    layout.xaxis.fixedrange = layout.yaxis.fixedrange = true;
  }
  await Plotly.newPlot(plot, traces, layout, { responsive: true, displayModeBar: false });
  if (layout.meta !== "labelled") return;
  plot.classList.add("labelled");
  // Plotly would widen a range of its own choosing each time that a name was moved.
  const widened = ([from, to]) => [from - 0.05 * (to - from), to + 0.05 * (to - from)];
  await Plotly.relayout(plot, {
    "xaxis.range": widened(plot.layout.xaxis.range),
    "yaxis.range": widened(plot.layout.yaxis.range),
    annotations: traces.map(labelOf),
  });
  await placeLabels(plot);
  plot.on("plotly_relayout", (changes) => {
    const isOurs = Object.keys(changes).every((key) => key.startsWith("annotations"));
    if (!isOurs) placeLabels(plot);
  });
}

// Drawing every chart at once would freeze a phone for seconds, so each waits until it is needed.
function drawWhenNear(plot, chart) {
  const drawOnce = () => {
    observer.disconnect();
    removeEventListener("beforeprint", drawOnce);
    draw(plot, chart);
  };
  const observer = new IntersectionObserver(
    (entries) => entries.some((entry) => entry.isIntersecting) && drawOnce(),
    { rootMargin: "200px" },
  );
  observer.observe(plot);
  addEventListener("beforeprint", drawOnce);
}

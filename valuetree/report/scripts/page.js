// The plots and the contents.

const plots = [];
for (const [title, charts] of Object.entries(data.sections)) {
  const figures = charts.map((chart) => {
    plots.push([make("div", { className: "plot" }), chart]);
    return make("figure", {}, make("figcaption", {}, chart.title), plots.at(-1)[0]);
  });
  const section = make("section", {}, make("h2", {}, title), make("div", { className: "charts" }, ...figures));
  document.querySelector("main").insertBefore(section, $("completions"));
}
if (!data.prompts.length) $("completions").remove();
document.querySelectorAll("section").forEach((section, number) => {
  section.id ||= `section-${number}`;
  $("contents").append(make("a", { href: `#${section.id}` }, section.querySelector("h2").textContent));
});
for (const [element, chart] of plots) {
  Plotly.newPlot(element, chart.data, chart.layout, { responsive: true, displayModeBar: false });
}

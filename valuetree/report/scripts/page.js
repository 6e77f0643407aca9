// The plots and the contents.

const plots = [];
for (const [title, charts] of Object.entries(data.sections)) {
  const figures = charts.map((chart) => {
    const plot = make("div", { className: "plot" });
    plots.push([plot, chart]);
    return make("figure", {}, make("figcaption", {}, chart.title), plot);
  });
  const grid = make("div", { className: "charts" }, ...figures);
  const section = make("section", {}, make("h2", {}, title), grid);
  document.querySelector("main").insertBefore(section, $("completions"));
}
if (!data.prompts.length) $("completions").remove();
document.querySelectorAll("section").forEach((section, number) => {
  section.id ||= `section-${number}`;
  const title = section.querySelector("h2").textContent;
  $("contents").append(make("a", { href: `#${section.id}` }, title));
});
for (const [element, chart] of plots) {
  Plotly.newPlot(element, chart.data, chart.layout, { responsive: true, displayModeBar: false });
}

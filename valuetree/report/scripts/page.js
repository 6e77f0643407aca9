// The sections of charts, and the contents.

function figure(chart) {
  const plot = make("div", { className: "plot" });
  plot.style.minHeight = `${chart.layout.height}px`;
  drawWhenNear(plot, chart);
  return make("figure", {}, make("figcaption", {}, chart.title), plot);
}

for (const [title, panels] of Object.entries(data.sections)) {
  const section = make("section", {}, make("h2", {}, title));
  for (const { note, charts, size } of panels) {
    if (note) section.append(make("p", { className: "reading" }, note));
    section.append(make("div", { className: `charts ${size}` }, ...charts.map(figure)));
  }
  document.querySelector("main").insertBefore(section, $("completions"));
}
if (!data.prompts.length) $("completions").remove();
document.querySelectorAll("section").forEach((section, number) => {
  section.id ||= `section-${number}`;
  const title = section.querySelector("h2").textContent;
  $("contents").append(make("a", { href: `#${section.id}` }, title));
});

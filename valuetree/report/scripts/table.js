// The table of results: sorting, copying, and a sign that it scrolls.

function copied(form) {
  const { lines, head } = data.copies[form];
  const rows = [...$("results").tBodies[0].rows].map((row) => lines[head + Number(row.dataset.row)]);
  return [...lines.slice(0, head), ...rows, ...lines.slice(head + rows.length)].join("\n");
}

function sortBy(heading) {
  const sign = heading.ariaSort === "descending" || (!heading.ariaSort && !heading.cellIndex) ? 1 : -1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = $("results").tBodies[0];
  body.append(...[...body.rows].sort((...rows) => {
    const [one, other] = rows.map((row) => row.cells[heading.cellIndex]);
    const blank = !one.textContent - !other.textContent;
    const numeric = one.dataset.value - other.dataset.value;
    return blank || sign * (Number.isNaN(numeric) ? one.textContent.localeCompare(other.textContent, "en", { numeric: true }) : numeric);
  }));
}

if ($("results")) {
  for (const heading of $("results").tHead.rows[0].cells) heading.firstChild.onclick = () => sortBy(heading);

  // A page opened from a file may not have the clipboard's API, so the buttons raise a copy event too.
  let asked = null;
  for (const button of document.querySelectorAll("[data-copy]")) {
    button.onclick = () => {
      asked = button.dataset.copy;
      $("copied").textContent = document.execCommand("copy") ? "Copied." : "The browser refused to copy.";
      asked = null;
    };
  }
  document.addEventListener("copy", (event) => {
    const rows = [...$("results").rows].filter((row) => getSelection().containsNode(row, true));
    const inside = rows.length > 1 && $("results").closest("section").contains(getSelection().getRangeAt(0).commonAncestorContainer);
    if (!asked && !inside) return;
    event.clipboardData.setData("text/plain", copied(asked ?? "sheet"));
    event.preventDefault();
  });

  const frame = $("results").parentElement;
  new ResizeObserver(() => ($("more").hidden = frame.scrollWidth <= frame.clientWidth)).observe(frame);
}

// The table of results: sorting, copying, and a sign that it scrolls.

function copied(form) {
  const { lines, head } = data.copies[form];
  const shown = [...$("results").tBodies[0].rows];
  const rows = shown.map((row) => lines[head + Number(row.dataset.row)]);
  return [...lines.slice(0, head), ...rows, ...lines.slice(head + rows.length)].join("\n");
}

// Cells with no figure come last, whichever way the others are sorted.
function compareCells(one, other, sign) {
  const isBlank = (cell) => ["", "–"].includes(cell.textContent);
  if (isBlank(one) !== isBlank(other)) return isBlank(one) ? 1 : -1;
  const difference = one.dataset.value - other.dataset.value;
  if (!Number.isNaN(difference)) return sign * difference;
  return sign * one.textContent.localeCompare(other.textContent, "en", { numeric: true });
}

// Names start in ascending order, and figures with the highest.
function sortBy(heading) {
  const column = heading.cellIndex;
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : column === 0;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const sign = ascending ? 1 : -1;
  const body = $("results").tBodies[0];
  const rows = [...body.rows];
  rows.sort((one, other) => compareCells(one.cells[column], other.cells[column], sign));
  body.append(...rows);
}

function selectionIsOfTheTable() {
  const selection = getSelection();
  const rows = [...$("results").rows].filter((row) => selection.containsNode(row, true));
  if (rows.length < 2) return false;
  return $("results").closest("section").contains(selection.getRangeAt(0).commonAncestorContainer);
}

// A page opened from a file may lack the clipboard's API, so the buttons raise a copy event too.
function enableCopying() {
  let asked = null;
  for (const button of document.querySelectorAll("[data-copy]")) {
    button.onclick = () => {
      asked = button.dataset.copy;
      const worked = document.execCommand("copy");
      $("copied").textContent = worked ? "Copied." : "The browser refused to copy.";
      asked = null;
    };
  }
  document.addEventListener("copy", (event) => {
    if (!asked && !selectionIsOfTheTable()) return;
    event.clipboardData.setData("text/plain", copied(asked ?? "sheet"));
    event.preventDefault();
  });
}

if ($("results")) {
  for (const heading of $("results").tHead.rows[0].cells) {
    heading.firstElementChild.onclick = () => sortBy(heading);
  }
  enableCopying();
  const frame = $("results").parentElement;
  const observer = new ResizeObserver(() => {
    $("more").hidden = frame.scrollWidth <= frame.clientWidth;
  });
  observer.observe(frame);
}

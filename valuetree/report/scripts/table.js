// The table of results: sorting, copying, and a sign that it scrolls.

// Each line of a row gives way to the same line of the row that now stands in its place.
// `shown` may be only some of the rows, and the others are then left out.
function copied(form, shown) {
  const lines = data.copies[form];
  const linesOf = (number) => lines.filter(([, row]) => row === number).map(([text]) => text);
  const byPlace = shown.map((row) => linesOf(Number(row.dataset.row)));
  return lines.flatMap(([text, row]) => (row === null ? text : (byPlace[row]?.shift() ?? [])));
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

function textWithin(range, node) {
  const own = new Range();
  own.selectNodeContents(node);
  if (!range.intersectsNode(node)) return "";
  if (range.compareBoundaryPoints(Range.START_TO_START, own) > 0) {
    own.setStart(range.startContainer, range.startOffset);
  }
  if (range.compareBoundaryPoints(Range.END_TO_END, own) < 0) {
    own.setEnd(range.endContainer, range.endOffset);
  }
  return own.toString().trim();
}

// Any selection but one of several rows of the table is left for the browser to copy.
function selectedRows() {
  if (!getSelection().rangeCount) return [];
  const range = getSelection().getRangeAt(0);
  if (range.toString().trim() !== textWithin(range, $("results"))) return [];
  const rows = [...$("results").rows].filter((row) => textWithin(range, row));
  return rows.length < 2 ? [] : rows.filter((row) => row.dataset.row);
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
    const rows = asked ? [...$("results").tBodies[0].rows] : selectedRows();
    if (!rows.length) return;
    event.clipboardData.setData("text/plain", copied(asked ?? "sheet", rows).join("\n"));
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

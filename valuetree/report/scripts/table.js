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

function sortBy(column, sign) {
  const headings = $("results").tHead.rows[0].cells;
  for (const heading of headings) heading.ariaSort = null;
  headings[column].ariaSort = sign > 0 ? "ascending" : "descending";
  const body = $("results").tBodies[0];
  const rows = [...body.rows];
  rows.sort((one, other) => compareCells(one.cells[column], other.cells[column], sign));
  body.append(...rows);
  remember({ column, sign });
}

// Names start in ascending order, and figures with the highest.
function toggleSort(column) {
  const firstSign = column === 0 ? 1 : -1;
  sortBy(column, column === place.column ? -place.sign : firstSign);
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

// The lines for a selection of several cells, which may go on into the notes. Any other selection
// is left for the browser to copy.
function selectedLines() {
  if (!getSelection().rangeCount) return [];
  const range = getSelection().getRangeAt(0);
  const textsOf = (nodes) => [...nodes].map((node) => textWithin(range, node)).filter(Boolean);
  const cells = textsOf($("results").querySelectorAll("th, td"));
  const notes = textsOf($("notes").children);
  const squeezed = (text) => text.replace(/\s/g, "");
  const hasNoMore = squeezed(range.toString()) === squeezed([...cells, ...notes].join(""));
  if (!hasNoMore || cells.length < 2) return [];
  const rows = [...$("results").tBodies[0].rows].filter((row) => textWithin(range, row));
  return [...copied("sheet", rows), ...(notes.length ? ["", ...notes] : [])];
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
    const lines = asked ? copied(asked, [...$("results").tBodies[0].rows]) : selectedLines();
    if (!lines.length) return;
    event.clipboardData.setData("text/plain", lines.join("\n"));
    event.preventDefault();
  });
}

if ($("results")) {
  const headings = $("results").tHead.rows[0].cells;
  for (const heading of headings) {
    heading.firstElementChild.onclick = () => toggleSort(heading.cellIndex);
  }
  if (headings[place.column]) sortBy(place.column, place.sign);
  enableCopying();
  const frame = $("results").parentElement;
  const observer = new ResizeObserver(() => {
    $("more").hidden = frame.scrollWidth <= frame.clientWidth;
  });
  observer.observe(frame);
}

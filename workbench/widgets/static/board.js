// Renders a game board, given as rows of cells or as text. `decorate(node, cell)` may extend each cell, given its row-major index.
function createBoardView(rows, size, decorate = () => {}) {
  if (typeof rows === "string") return html("pre", { class: "wb-board-text" }, rows);
  const columns = rows[0].length;
  const cellPixels = clamp(Math.floor(size / Math.max(columns, rows.length)), 14, 76);
  const cells = rows.flat().map((piece, cell) => {
    const owner = piece > 0 ? "first" : piece < 0 ? "second" : "none";
    const disc = html("i", {}, [0, 1].includes(Math.abs(piece)) ? null : formatNumber(Math.abs(piece)));
    const node = html("div", { "data-cell": cell, "data-owner": owner }, disc);
    decorate(node, cell);
    return node;
  });
  return html("div", { class: "wb-board", style: `grid-template-columns: repeat(${columns}, minmax(0, ${cellPixels}px))` }, cells);
}

// A table with one heading row. Each row is an array of cells, and the first row may be marked as the winner.
function createTable(headings, rows, markFirst) {
  const createRow = (tag, cells, attributes = {}) => html("tr", attributes, cells.map((cell) => html(tag, {}, cell)));
  return html(
    "table",
    { class: "wb-figures" },
    createRow("th", headings),
    rows.map((cells, index) => createRow("td", cells, markFirst && index === 0 ? { class: "wb-best" } : {})),
  );
}

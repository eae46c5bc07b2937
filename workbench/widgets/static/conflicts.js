// The demonstration browser's views of where demonstrators disagree.

const STRIP_NAMES = ["expert", "clone", "nearby in other episodes"];

// One action dimension, with a row of ticks for each of STRIP_NAMES.
function createStrip({ title, rows }, [low, high]) {
  const toX = (value) => 2 + (96 * (value - low)) / (high - low || 1);
  const ticks = rows.flatMap((values, row) =>
    values.map((value) => {
      const position = { x: toX(value) - 0.4, y: 2 + 20 * row, width: 0.8, height: 16, opacity: values.length > 1 ? 0.4 : 1 };
      return svg("rect", { ...position, class: getColourClass(row) }, svg("title", {}, `${STRIP_NAMES[row]}: ${formatNumber(value)}`));
    }),
  );
  return html(
    "section",
    {},
    html("b", {}, title),
    svg("svg", { class: "wb-columns-chart", viewBox: "0 0 100 60", preserveAspectRatio: "none" }, ticks),
    html("div", { class: "wb-ticks" }, [low, high].map((value) => html("span", {}, formatNumber(value, 2)))),
  );
}

// Observations as points, coloured by conflict. A click calls `onSelect` with the point's index.
function createConflictMap(onSelect) {
  const [points, marker] = [svg("g"), svg("circle", { r: 5, fill: "none", stroke: "var(--wb-red)", "stroke-width": 2 })];
  const [key, canvas] = [html("div"), svg("svg", { viewBox: "0 0 320 200", class: "wb-conflict-map" }, points, marker)];
  const node = html("section", { class: "wb-wide" }, html("b", {}, "Where demonstrators disagree"), canvas, key);
  let [shownId, toPosition] = [null, null];
  node.show = (map, [x, y]) => {
    if (map.id !== shownId) {
      const [xs, ys, conflicts] = [map.x, map.y, map.conflicts].map(unpackFloats);
      const [[left, right], [bottom, top], limits] = [computeExtent(xs), computeExtent(ys), [0, Math.max(0.1, ...conflicts)]];
      toPosition = (x, y) => ({ cx: 8 + (304 * (x - left)) / (right - left || 1), cy: 192 - (184 * (y - bottom)) / (top - bottom || 1) });
      const createPoint = (index) =>
        svg("circle", { ...toPosition(xs[index], ys[index]), r: 2.5, fill: getColour(conflicts[index], limits), onclick: () => onSelect(index) });
      points.replaceChildren(...range(xs.length).sort((a, b) => conflicts[a] - conflicts[b]).map(createPoint));
      key.replaceChildren(createColourKey(limits));
      shownId = map.id;
    }
    populateNode(marker, toPosition(x, y), []);
  };
  return node;
}

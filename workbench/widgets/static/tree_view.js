// A search's chosen move and final ranking, its tree and controls, the reasons for one simulation's path, and the selected node.

const CONSTANTS = {
  c1: { low: 0, high: 5 },
  c2: { low: 1, high: 1e5, log: true },
  noise_fraction: { low: 0, high: 1 },
  noise_alpha: { low: 0.03, high: 10, log: true },
  considered: { low: 1, high: 64, isInteger: true },
  scale: { low: 0, high: 4 },
};
const TREE_HEIGHT = 400;
const formatCompact = (value) => (Math.abs(value) < 10 ? value.toFixed(2) : formatNumber(value, 4));

// Depth increases to the right, and each subtree has its own vertical band. Only the subtree of `focus` is drawn.
function drawTree(canvas, state, focus, select, zoom) {
  const [depth, top, height, parent, prior, over, visits, q, chance, proof] = "depth top height parent prior over visits q chance proof"
    .split(" ")
    .map((name) => unpackFloats(state[name]));
  const isProven = (node) => Number.isFinite(proof[node]);
  const isInSubtree = [];
  for (const node of range(depth.length)) isInSubtree[node] = node === focus || (parent[node] >= 0 && isInSubtree[parent[node]]);
  const levels = computeExtent(depth.filter((_, node) => isInSubtree[node]))[1] - depth[focus];
  const availableWidth = canvas.parentNode.clientWidth || 600;
  const column = clamp((availableWidth - 60) / Math.max(levels, 1), 118, 200);
  const x = (node) => 14 + (depth[node] - depth[focus]) * column;
  const getBandHeight = (node) => (height[node] / height[focus]) * (TREE_HEIGHT - 24);
  const y = (node) => 16 + ((top[node] - top[focus]) / height[focus]) * (TREE_HEIGHT - 24) + getBandHeight(node) / 2;
  const getWeight = (node) => Math.sqrt(visits[node] / visits[focus]);
  const nodes = range(depth.length).filter((node) => isInSubtree[node] && visits[node]);
  const scale = computeExtent(nodes.map((node) => q[node]));
  const formatEdgePath = (node) => {
    const [from, bend] = [parent[node], x(parent[node]) + 22];
    const [y0, y1] = [y(from).toFixed(1), y(node).toFixed(1)];
    return `M${x(from)},${y0}C${bend},${y0} ${bend - 10},${y1} ${bend + 8},${y1}H${x(node)}`;
  };
  const filterDescendants = (list) => list.filter((node) => isInSubtree[node] && node !== focus);
  const createPath = (list, attributes) => svg("path", { ...attributes, d: filterDescendants(list).map(formatEdgePath).join("") });
  // One path for each thickness, because thousands of elements are slow to lay out.
  const getThickness = (node) => Math.round(1 + 10 * getWeight(node)) / 2;
  const createEdges = (width) => createPath(nodes.filter((node) => getThickness(node) === width), { class: "wb-edge", "stroke-width": width });
  const formatTooltip = (node) => `${state.names[node]}\nN ${visits[node]}  Q ${formatNumber(q[node], 4)}  P ${formatNumber(prior[node], 2)}${isProven(node) ? `\nproven return ${formatNumber(proof[node], 4)}` : ""}`;
  const createNodeMarker = (node) => {
    const radius = clamp(getBandHeight(node) / 2, 1.5, 3 + 6 * getWeight(node));
    const shape = over[node]
      ? svg("rect", { x: x(node) - radius, y: y(node) - radius, width: 2 * radius, height: 2 * radius })
      : chance[node]
        ? svg("polygon", { points: [[-1.3, 0], [0, -1.3], [1.3, 0], [0, 1.3]].map(([dx, dy]) => [x(node) + dx * radius, y(node) + dy * radius]).join(" ") })
        : svg("circle", { cx: x(node), cy: y(node), r: radius });
    const className = `wb-node${isProven(node) ? " wb-proven" : ""}${node === state.node.id ? " wb-selected" : ""}`;
    return populateNode(shape, { class: className, fill: getColour(q[node], scale), "data-node": node }, []);
  };
  const createLabels = (node) => {
    const createText = (offset, content, className = "") => svg("text", { x: x(node) - 9, y: y(node) + offset, "text-anchor": "end", class: className }, content);
    if (getBandHeight(node) < 11) return [];
    if (getBandHeight(node) < 27) return [createText(-3, `${state.names[node]} · N ${visits[node]}`)];
    return [createText(-5, `${state.names[node]} · N ${visits[node]}`, "wb-edge-name"), createText(12, `Q ${isProven(node) ? "= " : ""}${formatCompact(q[node])} P ${prior[node].toFixed(2)}`)];
  };

  canvas.setAttribute("width", Math.max(availableWidth - 2, levels * column + 40));
  canvas.replaceChildren(
    ...[...new Set(nodes.map(getThickness))].map(createEdges),
    createPath(state.best, { class: "wb-principal" }),
    createPath(state.path, { class: "wb-walked" }),
    ...filterDescendants(nodes).flatMap(createLabels),
    ...nodes.map(createNodeMarker),
  );
  // Picks the nearest node, because nodes in a large tree are too small to click.
  const findNearestNode = (event) => {
    const box = canvas.getBoundingClientRect();
    const getDistance = (node) => Math.hypot(x(node) - event.clientX + box.left, y(node) - event.clientY + box.top);
    return nodes.reduce((best, node) => (getDistance(node) < getDistance(best) ? node : best));
  };
  canvas.onclick = (event) => (event.detail === 2 ? zoom : select)(findNearestNode(event));
  canvas.onpointermove = (event) => (canvas.parentNode.title = formatTooltip(findNearestNode(event)));
  return scale;
}

const formatEdge = ({ visits, prior, q }) => [formatCount(visits), formatNumber(prior), formatNumber(Math.abs(q) < 1 && q ? Number(q.toFixed(4)) : q, 4)];

// The outcome of the whole search, whichever simulation is being replayed.
function renderRanking({ rule, ranking: { moves, reason, visited_count } }) {
  const terms = rule === "Gumbel" ? { "σ(Q)": "exploit", "g + logit": "explore", score: "score" } : {};
  if (moves.some((move) => move.proof !== null)) terms["proven return"] = "proof";
  const rows = moves.map((move, index) => [
    index ? move.name : `${move.name} ★`,
    ...formatEdge(move),
    ...[...Object.values(terms), "policy"].map((field) => formatNumber(move[field], 4)),
  ]);
  const order = rule === "Gumbel" ? "score, the sum of σ(Q) (Q rescaled) and g + logit (Gumbel noise plus log P)" : "Q";
  const limit = visited_count > moves.length ? ` The first ${moves.length} of ${formatCount(visited_count)} are listed.` : "";
  return [
    html("p", {}, html("b", { class: "wb-title" }, `Chosen move: ${moves[0].name}`), `  ${reason}`),
    html("div", { class: "wb-ranking" }, createTable(["move", "N", "P", "Q", ...Object.keys(terms), "policy"], rows, true)),
    html("p", { class: "wb-muted" }, `Final ranking of ${formatCount(visited_count)} visited: the chosen move ★, then by visits N, then by ${order}.${limit}`),
  ];
}

function renderDecisions(state) {
  const isGumbel = state.rule === "Gumbel";
  return state.decisions.map(({ is_chance, candidates }, depth) => {
    const [first, second] = !isGumbel ? ["scaled Q", "bonus"] : depth ? ["π′", "−share"] : ["σ(Q)", "g + logit"];
    const rows = candidates.map((entry, index) => [
      `${index ? "" : "→ "}${entry.name}${entry.chosen ? " ★" : ""}`,
      ...formatEdge(entry),
      ...[entry.exploit, entry.explore].map((value) => formatNumber(value)),
      entry.is_refuted ? "refuted" : entry.score === null ? "waits" : formatNumber(entry.score),
    ]);
    const [winner, runnerUp] = candidates;
    const getMargin = (term) => winner[term] - runnerUp[term];
    const explainDecision = () => {
      if (is_chance) return "this is a chance node, which visits each outcome in proportion to its probability";
      if (runnerUp?.is_refuted) return "proofs have ruled out the others";
      if (!runnerUp) return winner.visits ? "it is the only legal one" : "none has been tried yet, and no other is likelier";
      if (runnerUp.score === null) return "sequential halving visits its candidates in turn, and it is next";
      if (getMargin("score") === 0) return "it won a tie";
      return `it leads edge ${runnerUp.name} by ${formatNumber(getMargin("score"), 2)}, through its ${getMargin("exploit") >= getMargin("explore") ? first : second}`;
    };
    return html(
      "section",
      { class: "wb-reason" },
      html("p", {}, `${depth ? `At depth ${depth}` : "At the root"}, it followed edge ${winner.name}: ${explainDecision()}.`),
      is_chance
        ? createTable(["outcome", "N", "P", "Q", "P / (1 + N)"], rows.map((row) => [...row.slice(0, 4), row.at(-1)]))
        : createTable(["edge", "N", "P", "Q", first, second, "score"], rows),
    );
  });
}

// Sampled actions in [-1, 1]: stems for one dimension, and otherwise dots in two of them, sized by their visits.
function renderActionSpace(state, [xAxis, yAxis], select) {
  const [visits, q] = [unpackFloats(state.visits), unpackFloats(state.q)];
  const samples = state.node.drawn.map(({ at, node }) => ({ at, node, visits: visits[node] ?? 0, q: q[node] }));
  const isOneDimensional = samples[0].at.length === 1;
  const [width, height] = [230, isOneDimensional ? 110 : 230];
  const maxVisits = Math.max(1, ...samples.map((entry) => entry.visits));
  const scale = computeExtent(samples.map((entry) => entry.q));
  const toPixels = (value, size) => 14 + ((value + 1) / 2) * (size - 28);
  const marks = samples.flatMap((entry) => {
    const cx = toPixels(entry.at[xAxis], width);
    const cy = height - toPixels(isOneDimensional ? (2 * entry.visits) / maxVisits - 1 : entry.at[yAxis], height);
    const attributes = { cx, cy, r: isOneDimensional ? 4 : 3 + 8 * Math.sqrt(entry.visits / maxVisits), fill: getColour(entry.q, scale), class: "wb-node wb-drawn" };
    const hint = svg("title", {}, `${entry.at.map((value) => formatNumber(value)).join(", ")}\nN ${entry.visits}  Q ${formatNumber(entry.q)}`);
    return [
      isOneDimensional ? svg("line", { class: "wb-axis", x1: cx, x2: cx, y1: cy, y2: height - 14 }) : null,
      svg("circle", { ...attributes, onclick: () => entry.node !== null && select(entry.node) }, hint),
    ];
  });
  const frame = svg("rect", { class: "wb-floor", x: 14, y: 14, width: width - 28, height: height - 28 });
  const ends = [-1, 0, 1].map((value) => svg("text", { x: toPixels(value, width), y: height - 2, "text-anchor": "middle" }, String(value)));
  return svg("svg", { width, height: height, role: "img", "aria-label": "sampled actions" }, frame, ends, marks);
}

function createTreeView(root, requestAction, abortSignal) {
  let [state, focus, axes, url] = [null, 0, [0, 1], null];
  const select = (node) => requestAction("select", { node });
  const showSimulation = (to) => requestAction("go", { simulation: clamp(to, 0, state.simulations) });
  const createStepButton = (label, offset) => createRepeatButton(label, () => requestAction("move_replay", { offset }));
  const outcome = html("section", { class: "wb-outcome" });
  const zoom = (node) => ((focus = node), draw(state));
  const rule = createSelect("rule", ["PUCT", "Gumbel"], (name) => requestAction("search", { rule: name }));
  const simulationSlider = createSlider("simulations", (simulations) => requestAction("search", { simulations }));
  const row = createSlider("root", throttleRequests((to) => requestAction("show_row", { row: to })), { eager: true });
  const constants = Object.fromEntries(Object.keys(CONSTANTS).map((name) => [name, createSlider(name, (value) => requestAction("search", { [name]: value }))]));
  const replay = createSlider("replay", throttleRequests(showSimulation), { eager: true });
  const canvas = svg("svg", { height: TREE_HEIGHT, class: "wb-tree", role: "img", "aria-label": "search tree" });
  const [key, decisionsPanel, details] = [html("span"), html("div", { class: "wb-wide wb-scroll" }), html("div", { class: "wb-side" })];
  const resetZoom = createButton("Whole tree", () => zoom(0));
  const legend = [createColouredText(1, "━ principal variation"), createColouredText(0, "┅ this simulation"), createMutedText("■ game over · ◆ chance · outlined: proven · double-click to zoom")];
  root.append(
    createHeader("Search", null, rule),
    html("div", { class: "wb-row" }, row, simulationSlider, Object.values(constants)),
    outcome,
    html("div", { class: "wb-row" }, legend, key),
    html("div", { class: "wb-tree-frame" }, canvas),
    html("div", { class: "wb-row" }, createStepButton("Back", -1), createStepButton("Next", 1), replay, resetZoom),
    html("div", { class: "wb-columns" }, decisionsPanel, details),
  );

  function renderNode({ path, facts, board, picture: pixels, state: text, drawn }) {
    URL.revokeObjectURL(url);
    url = pixels ? createImageUrl(pixels) : null;
    const dimensions = range(drawn?.[0].at.length ?? 0).map(String);
    const createAxisSelect = (name, axis) => {
      const node = createSelect(name, dimensions, (value) => ((axes[axis] = Number(value)), draw(state)));
      node.select.value = axes[axis];
      return node;
    };
    const rows = Object.entries(facts).map(([name, value]) => [name, formatNumber(value, 4)]);
    return [
      html("p", {}, html("b", { class: "wb-path-name" }, path.join(" → "))),
      board && createBoardView(board, 190),
      Array.isArray(board) && html("p", { class: "wb-muted" }, createColouredText(0, "●"), " is the player to move at the root."),
      url && html("img", { src: url, alt: "the state" }),
      drawn && html("p", { class: "wb-muted" }, "The actions drawn here, by visits"),
      drawn && renderActionSpace(state, axes, select),
      dimensions.length > 2 && html("div", { class: "wb-row" }, createAxisSelect("across", 0), createAxisSelect("up", 1)),
      html("table", {}, createFieldRows(text ? [...rows, ["state", text]] : rows)),
    ].filter(Boolean);
  }

  function draw(next) {
    const isNewTree = state && (state.names.join() !== next.names.join() || state.row !== next.row);
    if (JSON.stringify(state?.ranking) !== JSON.stringify(next.ranking)) outcome.replaceChildren(...renderRanking(next));
    state = next;
    if (isNewTree || !unpackFloats(state.visits)[focus]) focus = 0;
    rule.select.value = state.rule;
    simulationSlider.set({ low: 1, high: state.most_simulations, value: state.simulations, log: true, isInteger: true });
    replay.set({ low: 0, high: state.simulations, value: state.simulation, isInteger: true });
    row.set({ low: 0, high: state.rows - 1, value: state.row, isInteger: true });
    row.hidden = state.rows === 1;
    for (const [name, node] of Object.entries(constants)) {
      node.hidden = !(name in state.constants);
      if (!node.hidden) node.set({ ...CONSTANTS[name], value: state.constants[name] });
    }
    resetZoom.disabled = focus === 0;
    key.replaceChildren("Q ", createColourKey(drawTree(canvas, state, focus, select, zoom)));
    decisionsPanel.replaceChildren(
      html("p", { class: "wb-muted" }, state.simulation ? `Why simulation ${formatCount(state.simulation)} went this way` : "No simulation yet."),
      ...renderDecisions(state),
    );
    details.replaceChildren(...renderNode(state.node));
  }

  const resizeObserver = new ResizeObserver(() => state && drawTree(canvas, state, focus, select, zoom));
  resizeObserver.observe(canvas.parentNode);
  abortSignal.addEventListener("abort", () => (resizeObserver.disconnect(), URL.revokeObjectURL(url)));
  return draw;
}

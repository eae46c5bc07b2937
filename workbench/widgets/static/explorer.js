const splitRows = (values, width) => range(values.length / width).map((row) => values.subarray(row * width, (row + 1) * width));

// Draws the first two components of each goal as a 2-D map.
function drawGoalMap(state, achieved, goals, selectStep) {
  const walls = state.walls;
  const all = [...achieved, ...goals];
  const [[x0, x1], [y0, y1]] = [0, 1].map((axis) =>
    walls ? [0, axis ? walls.length : walls[0].length] : computeExtent(all.map((point) => point[axis])),
  );
  const scale = 270 / (Math.max(x1 - x0, y1 - y0) || 1);
  const toPixels = ([x, y]) => [150 + (x - (x0 + x1) / 2) * scale, 150 + (walls ? 1 : -1) * (y - (y0 + y1) / 2) * scale];
  const createDot = (point, r, className, attributes = {}) => svg("circle", { r, class: className, transform: `translate(${toPixels(point)})`, ...attributes });
  const createCell = (x, y, isWall) => {
    const [left, top] = toPixels([x, y]);
    return svg("rect", { x: left, y: top, width: scale + 0.4, height: scale + 0.4, class: isWall ? "wb-wall" : "wb-floor" });
  };
  return [
    ...(walls ?? []).flatMap((row, y) => row.map((isWall, x) => createCell(x, y, isWall))),
    svg("polyline", { class: "wb-path", points: achieved.map(toPixels).join(" ") }),
    createDot(goals[0], 9, "wb-real"),
    ...goals.slice(1).map((goal) => createDot(goal, 9, "wb-substitute")),
    ...achieved.slice(1).map((point, step) => createDot(point, 3, "wb-visited", { onclick: () => selectStep(step) })),
    svg("polyline", { class: "wb-move", points: achieved.slice(state.step, state.step + 2).map(toPixels).join(" ") }),
    createDot(achieved[state.step + 1], 5, "wb-chosen"),
  ];
}

// Goals with many components: a row for each step, then a row for each goal.
function drawGoalGrid(state, achieved, goals, selectStep) {
  const rows = [...achieved, [], ...goals];
  const [low, high] = computeExtent(rows.flatMap((row) => [...row]));
  const [width, height] = [280 / state.components, 296 / rows.length];
  const createMarker = (row, className) => svg("rect", { x: 2, y: 2 + row * height, width: 10, height: Math.max(height - 1, 2), class: className });
  const createCells = (row, index) =>
    Array.from(row, (value, column) =>
      svg("rect", {
        x: 18 + column * width,
        y: 2 + index * height,
        width: width * 0.92,
        height: height * 0.92,
        class: "wb-component",
        opacity: 0.12 + (0.88 * (value - low)) / (high - low || 1),
      }),
    );
  return [
    ...rows.map((row, index) => svg("g", { onclick: () => index < achieved.length && selectStep(index - 1) }, createCells(row, index))),
    createMarker(state.step + 1, "wb-chosen"),
    ...goals.map((_, index) => createMarker(achieved.length + 1 + index, index ? "wb-substitute" : "wb-real")),
  ];
}

export default createWidget((root, requestAction, initialState) => {
  const createShowHandler = (name) => throttleRequests((value) => requestAction("show", { [name]: value }));
  const [episode, step, k] = ["episode", "step", "k"].map((name) => createSlider(name, createShowHandler(name), { eager: true }));
  const strategy = createSelect("strategy", ["future", "final", "episode"], createShowHandler("strategy"));
  const canvas = svg("svg", { viewBox: "0 0 300 300", class: "wb-map", role: "img", "aria-label": "the trajectory" });
  const [table, key, means] = [html("div", { class: "wb-rewards" }), html("div"), html("p")];
  const curves = createLineChart("", 170, { xLabel: "env steps", latest: true });
  const legend = html("p", { class: "wb-legend" }, createColouredText(0, "● this step"), createColouredText(2, "● real goal"), createColouredText(1, "○ substituted"));
  root.append(
    createHeader("Hindsight", initialState.title, createButtonGroup(strategy, createRepeatButton("Draw again", () => requestAction("resample_goals")))),
    html("div", { class: "wb-row" }, episode, step, k),
    html(
      "div",
      { class: "wb-columns" },
      html("div", { class: "wb-side wb-centred" }, canvas, legend),
      html(
        "div",
        { class: "wb-wide" },
        html("b", {}, "reward of each step under each goal"),
        table,
        html("div", { class: "wb-row" }, key, createMutedText("A dot marks a step that ends the episode under that goal.")),
        means,
      ),
    ),
    curves,
  );

  return (state) => {
    const selectStep = createShowHandler("step");
    episode.set({ low: 0, high: state.episodes - 1, value: state.episode, isInteger: true });
    step.set({ low: 0, high: state.length - 1, value: state.step, isInteger: true });
    k.set({ low: 0, high: state.max_goal_count, value: state.k, isInteger: true });
    strategy.select.value = state.strategy;
    const [achieved, goals] = [state.achieved, state.goals].map((view) => splitRows(unpackFloats(view), state.components));
    canvas.replaceChildren(...(state.spatial ? drawGoalMap : drawGoalGrid)(state, achieved, goals, selectStep));

    const limits = computeExtent(unpackFloats(state.rewards));
    const [rewards, ended] = [state.rewards, state.terminated].map((view) => splitRows(unpackFloats(view), state.length));
    const createCell = (row) => (reward, index) =>
      html("i", {
        class: `${index === state.step ? "wb-this" : ""} ${ended[row][index] ? "wb-ended" : ""}`,
        style: `background: ${getColour(reward, limits)}`,
        title: `step ${index}: reward ${formatNumber(reward)}`,
        onclick: () => selectStep(index),
      });
    table.replaceChildren(
      ...state.labels.flatMap((label, row) => [
        html("span", { class: `wb-goal wb-colour-${row ? 1 : 2}` }, label),
        html("div", {}, Array.from(rewards[row], createCell(row))),
        html("output", {}, formatNumber(rewards[row][state.step])),
      ]),
    );
    key.replaceChildren(createColourKey(limits));
    const [stored, relabelled] = state.mean_rewards.map((mean) => formatNumber(mean));
    const sample = state.sample_size < state.buffer_size ? `a sample of ${formatCount(state.sample_size)} of the` : "all";
    means.textContent = `Over ${sample} ${formatCount(state.buffer_size)} stored steps, the mean reward is ${stored} as stored, and ${relabelled} relabelled with k = ${state.exact_k}.`;
    curves.hidden = !state.curves.some((curve) => curve.x.byteLength);
    const isExact = state.curve_name.startsWith("evaluation");
    curves.show({ title: state.curve_name, series: state.curves.map(unpackCurve), smoothing: isExact ? 0 : 0.25 });
  };
});

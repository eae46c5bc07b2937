const CHUNK_BYTES = 2_000_000;

function createSensorView() {
  const [title, image, chart] = [html("b"), html("img", { alt: "a sensor's image" }), html("div")];
  const node = html("section", { class: "wb-sensor" }, title, image, chart);
  node.show = (sensor) => {
    title.textContent = sensor.title;
    showImage(image, sensor.picture);
    if (!sensor.values) return chart.replaceChildren();
    const [values, magnitudes] = [sensor.values, sensor.reach].map(unpackFloats);
    const numbers = Array.from(values.length <= 16 ? values : [], (value) => html("span", {}, formatNumber(value, 2)));
    chart.style.maxWidth = `${values.length * BAR_PIXELS}px`;
    chart.replaceChildren(
      createBarChart([values.map((value, index) => value / (magnitudes[index] || 1))], (index) => `${index}: ${formatNumber(values[index], 4)}`, true),
      html("div", { class: "wb-ticks wb-each" }, numbers),
    );
  };
  return node;
}

export default createWidget((root, requestAction, initialState) => {
  let [state, file] = [initialState, null];
  const summary = createMutedText();
  const path = html("input", { type: "text", placeholder: "file, folder or Minari id", "aria-label": "path" });
  const open = createButton("Open", () => path.value.trim() && requestAction("load", { path: path.value }));
  const picker = html("input", { type: "file", hidden: "", onchange: () => ((file = picker.files[0]), sendChunk(0)) });
  const upload = createButton("Upload", () => ((picker.value = ""), picker.click()));
  const [episode, step] = ["episode", "step"].map((name) => createSlider(name, throttleRequests((value) => requestAction("show", { [name]: value })), { eager: true }));
  const next = createRepeatButton("Next disagreement", () => requestAction("next_disagreement"));
  const [sensors, fieldTable, messages] = [html("div", { class: "wb-wide wb-scroll" }), html("table"), html("div")];
  const [rewards, gaps] = [createLineChart("reward", 84), createLineChart("disagreement", 84)];
  const [histograms, legend] = [html("div", { class: "wb-tiles" }), html("span", { class: "wb-legend" })];
  const conflictMap = createConflictMap((index) => requestAction("show_map_point", { index }));
  const strips = html("div", { class: "wb-wide" });
  const conflicts = html("div", { class: "wb-columns" }, conflictMap, strips);
  const body = html(
    "div",
    {},
    html("div", { class: "wb-row" }, episode, step, next),
    html("div", { class: "wb-columns" }, sensors, html("div", { class: "wb-wide" }, fieldTable, rewards, gaps)),
    conflicts,
    html("div", { class: "wb-row" }, html("b", {}, "Actions over all episodes"), legend),
    histograms,
  );
  root.classList.add("wb-browser");
  root.append(createHeader("Demonstrations", "no file", summary, createButtonGroup(path, open, upload, picker)), body, messages);
  const title = root.querySelector(".wb-title b");

  async function sendChunk(offset) {
    if (!file) return;
    const { name, size } = file;
    upload.disabled = true; // the chunks of two files would interleave
    upload.textContent = `${Math.round((100 * offset) / (size || 1))}%`;
    requestAction("upload", { name, offset, size }, [await file.slice(offset, offset + CHUNK_BYTES).arrayBuffer()]);
  }

  path.addEventListener("keydown", (event) => event.key === "Enter" && open.click());
  bindKeys(root, { ArrowLeft: -1, ArrowRight: 1 }, (offset) => state.episodes && requestAction("move_step", { offset }));

  return (nextState) => {
    const isAcknowledged = nextState.pieces !== state.pieces;
    state = nextState;
    if (isAcknowledged && state.received) sendChunk(state.received);
    else if (isAcknowledged) [file, upload.textContent, upload.disabled] = [null, "Upload", false];
    title.textContent = state.title;
    body.hidden = !state.episodes;
    messages.replaceChildren(
      ...state.warnings.map((text) => html("p", { class: "wb-warning" }, text)),
      ...state.notes.map((text) => html("p", { class: "wb-muted" }, text)),
    );
    if (!state.episodes) return void (summary.textContent = "Open or upload a .demo, .npz or saved file.");
    const hasComparison = state.agreement !== null;
    const agreement = hasComparison ? `, the clone agrees at ${(Math.floor(1000 * state.agreement) / 10).toFixed(1)}%` : "";
    summary.textContent = `${formatCount(state.episodes)} episode${state.episodes === 1 ? "" : "s"}, ${formatCount(state.steps)} steps, mean return ${formatNumber(state.mean, 4)}${agreement}`;
    episode.set({ low: 0, high: state.episodes - 1, value: state.episode, isInteger: true });
    step.set({ low: 0, high: state.length, value: state.step, isInteger: true });
    next.hidden = gaps.hidden = !hasComparison;
    next.disabled = state.agreement === 1;
    if (sensors.children.length !== state.sensors.length) sensors.replaceChildren(...state.sensors.map(createSensorView));
    state.sensors.forEach((sensor, index) => sensors.children[index].show(sensor));
    showFields(fieldTable, state.facts);
    fieldTable.classList.toggle("wb-disagrees", state.disagrees);
    const chartOptions = { span: [0, state.length], marks: [{ x: state.step }] };
    rewards.show({ series: [unpackCurve(state.rewards)], ...chartOptions });
    if (hasComparison) gaps.show({ series: [{ ...unpackCurve(state.gaps), colour: 1 }], ...chartOptions });
    conflicts.hidden = !state.conflicts;
    if (state.conflicts) {
      const { map, position, limits, strips: dimensions } = state.conflicts;
      const names = STRIP_NAMES.map((name, index) => (index === 1 && !hasComparison ? null : createColouredText(index, `● ${name}`)));
      conflictMap.show(map, position);
      strips.hidden = !dimensions.length || state.step === state.length;
      strips.replaceChildren(
        html("div", { class: "wb-row" }, html("b", {}, "Actions here"), html("span", { class: "wb-legend" }, names)),
        ...dimensions.map((dimension, index) => createStrip(dimension, limits[index])),
      );
    }
    legend.replaceChildren(...(hasComparison ? ["expert", "clone"] : []).map((name, index) => createColouredText(index, `● ${name}`)));
    histograms.replaceChildren(...state.histograms.map((histogram) => createHistogram(histogram, ["expert", "clone"])));
  };
});

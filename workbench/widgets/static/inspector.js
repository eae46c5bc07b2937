const getRingPoint = (fraction, radius) => [radius * Math.sin(2 * Math.PI * fraction), -radius * Math.cos(2 * Math.PI * fraction)];

function createRadialLine(fraction, from, to, className) {
  const [[x1, y1], [x2, y2]] = [getRingPoint(fraction, from), getRingPoint(fraction, to)];
  return svg("line", { x1, y1, x2, y2, class: className });
}

function createArc(from, to, stroke) {
  const formatArcTo = (fraction) => `A 108 108 0 0 1 ${getRingPoint(fraction, 108)}`;
  return svg("path", { d: `M ${getRingPoint(from, 108)} ${formatArcTo((from + to) / 2)} ${formatArcTo(to)}`, stroke, class: "wb-arc" });
}

function createRingElements(state, values, limits) {
  const { capacity, edges } = state;
  const [ends, slots] = [unpackFloats(state.ends), edges.at(-1)];
  // Wide segments are separated by a gap; narrow ones overlap, to hide the seams.
  const gap = edges.length > 121 ? -0.0004 : 0.0012;
  return [
    ...Array.from(values, (value, index) => createArc(edges[index] / slots + gap, edges[index + 1] / slots - gap, getColour(value, limits))),
    ...range(ends.length).filter((index) => ends[index] > 0).map((index) => createRadialLine(edges[index + 1] / slots, 128, 137, "wb-end")),
    createRadialLine((state.added % capacity) / slots, 80, 144, "wb-head"),
    state.step && svg("circle", { r: 5, class: "wb-chosen", transform: `translate(${getRingPoint((state.step.slot + 0.5) / slots, 81)})` }),
    svg("text", { y: -4, class: "wb-large", "text-anchor": "middle" }, formatCount(state.size)),
    svg("text", { y: 14, "text-anchor": "middle" }, `of ${formatCount(capacity)} steps`),
    slots < capacity && svg("text", { y: 28, "text-anchor": "middle" }, `first ${formatCount(slots)} slots shown`),
  ].filter(Boolean);
}

export default createWidget((root, requestAction, initialState) => {
  let state;
  const urls = [];
  const summary = createMutedText();
  const colour = createSelect("colour by", Object.keys(initialState.means), () => drawRing());
  const ring = svg("svg", { viewBox: "-150 -150 300 300", class: "wb-ring", role: "img", "aria-label": "the ring" });
  const key = html("div");
  // Selects on input, because JupyterLab intercepts Enter. The kernel's id replaces the text on blur.
  const selectId = throttleRequests((step_id) => requestAction("select", { step_id }));
  const oninput = () => id.value && (selectId(Math.trunc(Number(id.value))), drawIdWarning());
  const onblur = () => ((id.value = state.step.id), drawIdWarning());
  const id = html("input", { type: "number", "aria-label": "step id", oninput, onblur });
  const createStepButton = (label, offset) => createRepeatButton(label, () => requestAction("move_selection", { offset }));
  const reset = createButton("Reset sliders", () => requestAction("reset_preview"));
  const idWarning = html("span", { class: "wb-warning" });
  const note = html("span", { class: "wb-warning" });
  const [strip, target, table] = [html("div", { class: "wb-strip" }), html("p"), html("table")];
  const scales = {
    n_step: { low: 1, high: Math.max(20, initialState.options.n_step), isInteger: true },
    gamma: { low: 0, high: 1 },
    alpha: { low: 0, high: Math.max(1, initialState.options.alpha ?? 1) },
    beta: { low: 0, high: 1 },
  };
  const sliders = Object.fromEntries(
    Object.keys(scales).map((name) => [name, createSlider(name, throttleRequests((value) => requestAction("preview", { [name]: value })), { eager: true })]),
  );
  const axis = { xLabel: "steps from lowest to highest priority, %", log: true, latest: true };
  const probabilityChart = createLineChart("sampling probability, × uniform", 140, axis);
  const weightChart = createLineChart("importance weight", 140, axis);
  const sampling = html(
    "div",
    { class: "wb-columns" },
    html("div", { class: "wb-wide" }, sliders.alpha, probabilityChart),
    html("div", { class: "wb-wide" }, sliders.beta, weightChart),
  );
  const legend = html("p", { class: "wb-legend" }, createColouredText(1, "┃ write position"), createMutedText("╹ episode end"), createColouredText(0, "● this step"));
  const empty = html("p", { class: "wb-wide wb-muted" }, "The buffer is empty.");
  const detail = html(
    "div",
    { class: "wb-wide" },
    html("div", { class: "wb-row" }, html("b", {}, "step"), createStepButton("◀", -1), id, createStepButton("▶", 1), createButton("Newest", () => requestAction("select", { step_id: null })), idWarning, note),
    strip,
    html("p", { class: "wb-muted" }, "Its episode, coloured by reward. A bar above marks the stack, and one below the n-step window."),
    html("div", { class: "wb-row" }, sliders.n_step, sliders.gamma),
    target,
    html("div", { class: "wb-scroll" }, table),
  );
  root.append(
    createHeader("Buffer", initialState.title, summary, createButtonGroup(reset, createButton("Refresh", () => requestAction("refresh")))),
    html("div", { class: "wb-columns" }, html("div", { class: "wb-side wb-centred" }, colour, ring, key, legend), detail, empty),
    sampling,
  );

  ring.addEventListener("click", (event) => {
    id.blur();
    const box = ring.getBoundingClientRect();
    const angle = Math.atan2(event.clientX - box.left - box.width / 2, box.top + box.height / 2 - event.clientY);
    requestAction("select_slot", { slot: Math.floor(((angle / (2 * Math.PI) + 1) % 1) * state.edges.at(-1)) });
  });

  function drawRing() {
    const values = unpackFloats(state.means[colour.select.value]);
    ring.replaceChildren(...createRingElements(state, values, computeExtent(values)));
    key.replaceChildren(createColourKey(computeExtent(values)));
  }

  function drawIdWarning() {
    const [typed, oldest] = [Number(id.value), state.added - state.size];
    const isMissing = id.value && (typed < oldest || typed >= state.added);
    idWarning.textContent = isMissing ? `Only ids ${oldest} to ${state.added - 1} are stored. Showing step ${state.step.id}.` : "";
  }

  function drawStep(step) {
    if (document.activeElement !== id) id.value = step.id;
    drawIdWarning();
    note.textContent = step.sampleable ? "" : "Never sampled: part of its stack has been overwritten.";
    const limits = computeExtent([...unpackFloats(state.means.reward), ...step.nearby.map((neighbour) => neighbour.reward)]);
    strip.replaceChildren(
      ...step.nearby.map((neighbour) => {
        const classes = { "wb-in-window": neighbour.window, "wb-in-stack": neighbour.stack, "wb-ended": neighbour.ended, "wb-this": neighbour.id === step.id };
        return html(
          "div",
          {
            class: Object.keys(classes).filter((className) => classes[className]).join(" "),
            title: `step ${neighbour.id}, reward ${formatNumber(neighbour.reward)}${neighbour.ended ? ", ends the episode" : ""}`,
            onclick: () => requestAction("select", { step_id: neighbour.id }),
          },
          html("i", { style: `background: ${getColour(neighbour.reward, limits)}` }),
        );
      }),
    );
    const windowSteps = step.nearby.filter((neighbour) => neighbour.window);
    target.replaceChildren(
      html("b", {}, `target = ${formatNumber(step.target.reward, 4)} + ${formatNumber(step.target.discount, 4)} × V(next_obs)`),
      createMutedText(`  from the rewards ${windowSteps.map((neighbour) => formatNumber(neighbour.reward)).join(", ")}${state.players > 1 ? ", by each player in turn," : ""}`),
      createMutedText(` with γ = ${formatNumber(state.options.gamma, 6)}.`),
    );
    urls.splice(0).forEach((url) => URL.revokeObjectURL(url));
    const createFrameCell = (frame) =>
      typeof frame === "string" ? html("code", {}, frame) : html("img", { alt: "frame", src: urls[urls.push(createImageUrl(frame)) - 1] });
    const getLabel = (name) => (name.startsWith("next_obs") ? `${name}, after step ${step.last_id}` : name);
    const rows = [["id", String(step.id)], ...step.stacks.map(({ name, frames }) => [getLabel(name), frames.map(createFrameCell)]), ...step.fields];
    showFields(table, rows);
  }

  return (next) => {
    state = next;
    summary.textContent = `${formatCount(state.added)} steps added · ${state.memory}${state.following ? " · following the run" : ""}`;
    if (state.previewed.length) summary.append(html("span", { class: "wb-warning" }, ` · previewing ${state.previewed.join(", ")}`));
    for (const [name, value] of Object.entries(state.options)) {
      sliders[name].set({ ...scales[name], high: Math.max(scales[name].high, value), value });
      sliders[name].classList.toggle("wb-warning", state.previewed.includes(name));
    }
    reset.disabled = !state.previewed.length;
    drawRing();
    if (state.step) drawStep(state.step);
    [detail.hidden, key.hidden, empty.hidden, sampling.hidden] = [!state.step, !state.step, Boolean(state.step), !state.profile];
    if (state.profile) {
      const x = unpackFloats(state.profile.rank);
      probabilityChart.show({ series: [{ x, y: unpackFloats(state.profile.chance) }] });
      weightChart.show({ series: [{ x, y: unpackFloats(state.profile.weight), colour: 1 }] });
    }
  };
});

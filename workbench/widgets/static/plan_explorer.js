export default createWidget((root, requestAction, state, abortSignal) => {
  const note = createMutedText();
  const frame = html("img", { alt: "the env" });
  const step = createSlider("step", throttleRequests((value) => requestAction("show_step", { step: value })), { eager: true });
  const [source, reset] = [createMutedText(), createButton("Show recorded search", () => requestAction("reset_search"))];
  const valueChart = createLineChart("value along the episode", 130);
  const charts = Object.fromEntries(Object.keys(state.foresight).map((name) => [name, createLineChart(name, 110, { xLabel: "step" })]));
  root.append(
    createHeader("Plans", state.title, note),
    html(
      "div",
      { class: "wb-columns" },
      state.frame && html("div", { class: "wb-frame wb-small-frame" }, frame),
      html("div", { class: "wb-wide" }, valueChart, html("div", { class: "wb-tiles wb-pair" }, Object.values(charts))),
    ),
    html("div", { class: "wb-row" }, step),
    html("div", { class: "wb-row" }, reset, source),
    html("hr"),
  );
  const drawTree = createTreeView(root, requestAction, abortSignal);
  abortSignal.addEventListener("abort", () => URL.revokeObjectURL(frame.src));
  let shownStep = null;

  return (next) => {
    drawTree(next);
    reset.disabled = next.is_recorded;
    const origin = next.is_recorded ? "The recorded search" : "A new search, with the settings below and the current model";
    source.textContent = `${origin}. The episode took action ${next.action}${next.node.drawn ? ", which the tree scales to [-1, 1]" : ""}.`;
    if (shownStep === next.step) return;
    const [searched, returns] = [next.searched, next.returns].map(unpackFloats);
    const [x, last] = [range(returns.length), returns.length - 1];
    shownStep = next.step;
    showImage(frame, next.frame);
    note.textContent = `step ${formatCount(next.step)} of ${formatCount(returns.length)}: action ${next.action} ${next.moment}`;
    step.set({ low: 0, high: last, value: next.step, isInteger: true });
    const series = [{ name: "search", x, y: searched }, { name: "return that followed", x, y: returns }];
    valueChart.show({ series, span: [0, last], marks: [{ x: next.step }] });
    for (const [name, parts] of Object.entries(next.foresight)) {
      const [steps, predicted, actual] = parts.map(unpackFloats);
      charts[name].show({ series: [{ name: "imagined", x: steps, y: predicted }, { name: "real", x: steps, y: actual }] });
    }
  };
});

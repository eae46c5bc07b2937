export default createWidget((root, requestAction, initialState) => {
  let state = initialState;
  const names = ["expert", "agent"];
  const summary = createMutedText();
  const replay = createButton("Refresh", () => requestAction("play_episode", { seed: state.seed }));
  const next = createButton("Next episode", () => requestAction("play_episode", { seed: state.seed + 1 }));
  const charts = state.curves.map(({ name }) => createLineChart(name, 120, { xLabel: "step" }));
  const histograms = html("div", { class: "wb-columns wb-discriminators" });
  const legend = html("span", { class: "wb-legend" }, names.map((name, index) => createColouredText(index, `● ${name}`)));
  replay.title = "Play this episode again with the present agent and signals";
  root.append(
    createHeader("Rewards", state.title, summary, createButtonGroup(replay, next)),
    html("div", { class: "wb-columns" }, charts),
    ...(state.histograms.length ? [html("div", { class: "wb-row" }, html("b", {}, "Discriminator"), legend), histograms] : []),
  );

  return (nextState) => {
    state = nextState;
    root.querySelector(".wb-title b").textContent = state.title;
    summary.textContent = `seed ${state.seed}, ${formatCount(state.length)} steps`;
    state.curves.forEach((curve, index) =>
      charts[index].show({ series: [unpackCurve(curve)], title: `${curve.name} reward, sum ${formatNumber(curve.sum, 4)}` }),
    );
    histograms.replaceChildren(...state.histograms.map((histogram) => createHistogram(histogram, names)));
  };
});

export default createWidget((root, requestAction, { title, score }) => {
  const statusCounts = createMutedText();
  const bar = html("div");
  const chart = createLineChart(`mean ${score} so far`, 200, { xLabel: "steps", emptyText: "the workers are starting", latest: true, named: false });
  const table = html("table");
  const errors = html("div");
  const interruption = html("div", { class: "wb-error", role: "status" });
  root.classList.add("wb-overview");
  root.append(createHeader("Study", title, statusCounts), interruption, html("div", { class: "wb-progress" }, bar), chart, table, errors);

  return (state) => {
    const runs = state.settings.flatMap((setting) => setting.runs);
    const getProgress = (run) => (run.status === "failed" ? 1 : Math.min(run.steps / state.steps, 1));
    const createRunCell = (run) =>
      html(
        "span",
        { class: "wb-trial", "data-status": run.status, title: `${run.name}: ${run.status}, ${formatCount(run.steps)} steps` },
        html("i", { style: `width: ${100 * getProgress(run)}%` }),
        html("b", {}, run.status === "failed" ? "failed" : formatNumber(run.score)),
      );
    statusCounts.textContent = ["finished", "running", "waiting", "failed"]
      .map((status) => [runs.filter((run) => run.status === status).length, status])
      .filter(([number]) => number)
      .map((pair) => pair.join(" "))
      .join(" · ");
    interruption.textContent = state.interruption && `Interrupted: ${state.interruption}`;
    bar.style.width = `${(100 * sum(runs.map(getProgress))) / runs.length}%`;
    chart.show({ series: state.settings.map(unpackCurve), span: [0, state.steps] });
    table.replaceChildren(
      ...state.settings.map((setting, index) =>
        html("tr", { class: getColourClass(index) }, html("th", {}, html("span", {}, `● ${setting.name}`)), html("td", {}, setting.runs.map(createRunCell))),
      ),
    );
    // Only new ones are added, so that an open traceback stays open.
    const shownTitles = Array.from(errors.children, (node) => node.firstChild.textContent);
    for (const error of state.errors.filter(({ title }) => !shownTitles.includes(title))) {
      errors.append(html("details", {}, html("summary", { class: "wb-error" }, error.title), html("pre", {}, error.text)));
    }
  };
});

function formatDuration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export default createWidget((root, requestAction, initialState) => {
  let state, isActive;
  let smoothing = 0.25;
  const status = html("span", { class: "wb-badge" });
  const steps = html("span", { class: "wb-steps" });
  const throughput = createMutedText();
  const pause = createButton("Pause", () => requestAction(state.status === "paused" ? "resume" : "pause"));
  const controls = [pause, createRepeatButton("Step", () => requestAction("step")), createButton("Stop", () => requestAction("stop"))];
  const bar = html("div");
  const error = html("div", { class: "wb-error" });
  const returns = createLineChart("episode return", 230, { xLabel: "steps", emptyText: "no episode has ended yet", latest: true });
  const settingsPanel = html("div");
  const hint = html("p", { class: "wb-muted" });
  const smoothingSlider = createSlider("smoothing", (value) => ((smoothing = value), drawCharts()), { eager: true });
  const grid = html("div", { class: "wb-tiles" });
  const [sliders, charts] = [new Map(), new Map()];
  controls[1].title = "Run one iteration of the stages, then pause";
  smoothingSlider.set({ low: 0, high: 1, value: smoothing });
  root.classList.add("wb-dashboard");
  root.append(
    createHeader("Dashboard", initialState.title, status, steps, throughput, createButtonGroup(controls)),
    html("div", { class: "wb-progress" }, bar),
    error,
    html("div", { class: "wb-columns" }, returns, html("div", { class: "wb-side wb-settings-panel" }, settingsPanel, html("hr"), smoothingSlider, hint)),
    grid,
  );

  const getOrCreate = (cache, name, parent, createNode) => {
    if (!cache.has(name)) cache.set(name, parent.appendChild(createNode()));
    return cache.get(name);
  };

  function drawCharts() {
    const [training, ...others] = state.curves.map(unpackCurve);
    const span = [0, Math.max(state.steps, isActive ? Math.min(state.target, 2 * state.steps) : 0)];
    const shared = { marks: state.marks, span, smoothing };
    const greedy = others.filter((curve) => curve.name === "evaluation return");
    const series = [{ ...training, name: "training" }, ...greedy.map((curve) => ({ ...curve, name: "greedy", exact: true }))];
    returns.show({ ...shared, series, labelMarks: true });
    for (const curve of others.filter((other) => !greedy.includes(other))) {
      getOrCreate(charts, curve.name, grid, () => createLineChart(curve.name, 104, { latest: true })).show({ ...shared, series: [curve] });
    }
  }

  return (next) => {
    state = next;
    isActive = ["running", "paused"].includes(state.status);
    status.textContent = status.dataset.status = state.status;
    steps.dataset.steps = state.steps;
    steps.textContent = isActive ? `${formatCount(state.steps)} / ${formatCount(state.target)} steps` : `${formatCount(state.steps)} steps`;
    throughput.textContent = state.status === "running" && state.rate ? `${formatCount(state.rate)} steps/s · ${formatDuration(state.left)} left` : "";
    if (state.compiling) throughput.textContent = "compiling, once after installing";
    bar.style.width = isActive ? `${(100 * (state.steps - state.first)) / Math.max(state.target - state.first, 1)}%` : "0";
    pause.textContent = state.status === "paused" ? "Continue" : "Pause";
    for (const control of controls) control.disabled = !(isActive && state.live);
    error.textContent = state.error ?? "";
    hint.textContent = state.live ? "" : "For working controls, use await run.start(steps). An interrupt stops safely.";
    for (const setting of state.settings) {
      const createNode = () => createSlider(setting.name, (value) => requestAction("change", { name: setting.name, value }));
      getOrCreate(sliders, setting.name, settingsPanel, createNode).set({ ...setting, disabled: !state.live });
    }
    drawCharts();
  };
});

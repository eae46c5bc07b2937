export default createWidget((root, ask, first) => {
  let state = first;
  const createLabel = (text, control) => html("label", { class: "wb-choice" }, text, control);
  const createTextBox = (name, onchange) => html("input", { type: "text", spellcheck: "false", "aria-label": name, onchange });
  // A redraw must not undo what is being typed.
  const showText = (input, text) => input === document.activeElement || (input.value = text);
  const syncChildren = (parent, names, createChild) => {
    if (parent.dataset.names !== JSON.stringify(names)) parent.replaceChildren(...names.map(createChild));
    parent.dataset.names = JSON.stringify(names);
    return [...parent.children];
  };

  const choose = () => ask("choose", { algorithm: algorithm.select.value, env: env.value });
  const algorithm = createSelect("algorithm", first.algorithms, choose);
  const env = createTextBox("env", choose);
  const knownEnvs = createSelect("known envs", ["", ...first.envs], (id) => id && ((env.value = id), choose()));
  const steps = Object.assign(createTextBox("steps", () => {}), { value: "10000" });
  const start = createButton("Start run", () => ask("start", { steps: steps.value }));
  const form = html("div", { class: "wb-form" });
  const formError = html("div", { class: "wb-error" });
  const curve = createSelect("curve", [], (name) => ask("overlay", { curve: name }));
  const chart = createLineChart("runs", 220, { xLabel: "steps", emptyText: "start a run to see its curve", latest: true, named: false });
  const list = html("div");
  const directory = html("p", { class: "wb-muted" });
  const skipped = html("p", { class: "wb-warning wb-skipped" });
  const views = html("span", { class: "wb-views" });
  const code = html("pre", { "aria-label": "code", hidden: "" });
  const copied = createMutedText();
  const copy = createButton("Copy as code", async () => {
    code.hidden = false;
    try {
      await navigator.clipboard.writeText(state.code);
      copied.textContent = "copied";
    } catch {
      copied.textContent = "the browser denied clipboard access: select the code below";
    }
  });
  const more = createButton("Train more", () => ask("train_more", { steps: steps.value }));
  const tools = html("div", { class: "wb-row" }, views, createButtonGroup(copied, more, copy));
  root.classList.add("wb-lab");
  env.classList.add("wb-env");
  start.classList.add("wb-primary");
  root.append(
    createHeader("Lab", null, algorithm, createLabel("env", env), knownEnvs),
    form,
    formError,
    html("div", { class: "wb-row" }, createLabel("steps", steps), start, createButton("Reset settings", () => ask("reset")), curve),
    chart,
    list,
    tools,
    code,
    directory,
    skipped,
  );

  function createField([name, isSwitch]) {
    const input = createTextBox(name, () => ask("edit", { name, text: isSwitch ? String(input.checked) : input.value }));
    if (isSwitch) input.type = "checkbox";
    return html("label", {}, html("span", { title: name }, name), input);
  }

  // A removed run keeps its row, so that no other row moves under the pointer.
  function createRunRow([number, isRemoved]) {
    const node = html("div", { class: isRemoved ? "wb-removed-run" : `wb-run ${getColourClass(number - 1)}` });
    if (isRemoved) {
      const label = createMutedText();
      node.append(label, createButton("Undo", () => ask("undo_remove", { number })));
      return Object.assign(node, { show: (run) => (label.textContent = `Removed ${run.name}`) });
    }
    const name = createButton("", () => ask("select", { number }));
    const resume = createButton("Resume", () => ask("resume", { number }));
    const [badge, progress, message] = [html("span", { class: "wb-badge" }), html("output"), html("div", { class: "wb-error" })];
    name.classList.add("wb-run-name");
    node.append(name, createButtonGroup(resume, badge, progress, createButton("Remove", () => ask("remove", { number }))), message);
    node.show = (run) => {
      if (name.textContent !== `● ${run.name}`) name.textContent = `● ${run.name}`;
      name.setAttribute("aria-pressed", run.number === state.selected);
      resume.hidden = run.target === null || run.status === "running";
      badge.textContent = badge.dataset.status = run.status;
      progress.textContent = `${formatCount(run.steps)}${run.target === null ? "" : ` / ${formatCount(run.target)}`} steps`;
      message.textContent = run.message;
    };
    return node;
  }

  return (next) => {
    if (next.code !== state.code) copied.textContent = "";
    state = next;
    syncChildren(algorithm.select, state.algorithms, (name) => html("option", {}, name));
    algorithm.select.value = state.algorithm;
    showText(env, state.env);
    syncChildren(knownEnvs.select, ["", ...state.envs], (id) => html("option", {}, id));
    knownEnvs.select.value = state.env;
    formError.textContent = state.formError;
    syncChildren(form, state.fields.map((setting) => [setting.name, setting.switch !== null]), createField).forEach((node, index) => {
      const setting = state.fields[index];
      node.lastChild.title = setting.hint;
      node.classList.toggle("wb-edited", setting.edited);
      if (setting.switch === null) showText(node.lastChild, setting.text);
      else node.lastChild.checked = setting.switch;
    });
    syncChildren(curve.select, state.curves, (name) => html("option", {}, name));
    curve.select.value = state.curve;
    const series = state.runs.map((run) => ({ ...unpackCurve(run), colour: run.number - 1, prefix: `run ${run.number}: ` }));
    chart.show({ title: state.curve, series, span: [0, Math.max(0, ...state.runs.map((run) => run.steps))], smoothing: 0.25 });
    const rows = [...state.runs, ...state.removed].sort((a, b) => a.number - b.number);
    const rowKeys = rows.map((run) => [run.number, state.removed.includes(run)]);
    syncChildren(list, rowKeys, createRunRow).forEach((node, index) => node.show(rows[index]));
    directory.textContent = `Runs are saved in ${state.directory}`;
    skipped.textContent = state.skipped.join("\n");
    for (const node of syncChildren(views, state.views, (view) => createButton(view, () => ask("open_view", { view })))) {
      node.setAttribute("aria-pressed", node.textContent === state.view);
    }
    tools.hidden = !state.selected;
    code.hidden ||= tools.hidden;
    if (code.textContent !== state.code) code.textContent = state.code;
  };
});

// Keeps a widget's figure in the saved notebook.
//
// JupyterLab renders an output that names a widget as "model not found" once the kernel is gone, even if the output also
// has an image. So each such output is saved as its figure, with the model id in its metadata. If the kernel still has
// that model when the notebook is opened, the model restores its output.

const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";
const MODEL_ID_KEY = "workbench_model_id";
const TRACKERS_KEY = Symbol.for("workbench.trackers"); // each widget has its own copy of this module
const SNAPSHOT_TIMEOUT_MS = 4000;
const IDLE_DELAY_MS = 5000;

// Returns the notebook's trackers by model id. The first call wraps the methods that save the notebook.
function getTrackers(context) {
  if (context[TRACKERS_KEY]) return context[TRACKERS_KEY];
  const trackers = (context[TRACKERS_KEY] = new Map());
  const [save, toJSON] = [context.save.bind(context), context.model.toJSON.bind(context.model)];
  context.save = async (...args) => {
    await Promise.allSettled([...trackers.values()].map((tracker) => tracker.updateSnapshot()));
    return save(...args);
  };
  const toStaticOutput = (output) => {
    const { [WIDGET_MIME_TYPE]: view, ...data } = output.data ?? {};
    const tracker = trackers.get(view?.model_id);
    if (!tracker) return output;
    return { ...output, data: { ...data, ...tracker.snapshot }, metadata: { [MODEL_ID_KEY]: view.model_id } };
  };
  context.model.toJSON = () => {
    const notebook = toJSON();
    const cells = notebook.cells.map((cell) => (cell.outputs ? { ...cell, outputs: cell.outputs.map(toStaticOutput) } : cell));
    return { ...notebook, cells };
  };
  return trackers;
}

// Returns `{ outputs, index, output }` for each output of the widget, live or static.
function findOutputs(notebook, modelId) {
  return [...notebook.cells].flatMap(({ outputs }) =>
    range(outputs?.length ?? 0)
      .map((index) => ({ outputs, index, output: outputs.get(index) }))
      .filter(({ output }) => (output.data[WIDGET_MIME_TYPE]?.model_id ?? output.metadata[MODEL_ID_KEY]) === modelId),
  );
}

function trackOutputs(model) {
  const context = model.widget_manager?.context;
  if (!context?.model?.cells) return; // only JupyterLab and Jupyter Notebook expose the document
  const notebook = context.model;
  const modelId = model.get("output_model_id");
  const sendRequest = createRequester(model);
  const trackers = getTrackers(context);
  let [isStale, pendingCount] = [false, 0];
  let pendingUpdate, timeout, idleTimer;

  const tracker = {
    snapshot: null,
    // The kernel draws the figure only on request, because that takes far longer than a refresh. A running cell can
    // block the reply, so all pending requests share one timeout.
    updateSnapshot() {
      const outputs = findOutputs(notebook, modelId);
      const getImage = (output) => (tracker.snapshot ?? output.data)["image/png"];
      if (!outputs.some(({ output }) => isStale || !getImage(output))) return pendingUpdate;
      const reply = sendRequest({ snapshot: true }).then((snapshot) => {
        pendingCount -= 1;
        if (!snapshot || snapshot["image/png"] === getImage(outputs[0].output)) return;
        tracker.snapshot = snapshot;
        notebook.dirty = true;
      });
      if (pendingCount === 0) timeout = new Promise((resolve) => setTimeout(resolve, SNAPSHOT_TIMEOUT_MS));
      [isStale, pendingCount] = [false, pendingCount + 1];
      return (pendingUpdate = Promise.race([reply, timeout]));
    },
  };
  const markStale = () => {
    isStale = true;
    clearTimeout(idleTimer);
    idleTimer = setTimeout(tracker.updateSnapshot, IDLE_DELAY_MS);
  };
  // A reloaded page ignores the kernel's display updates, so it replaces the output itself.
  const applyFinalOutput = () => {
    const data = model.get("final_output");
    if (!data) return;
    for (const { outputs, index } of findOutputs(notebook, modelId)) outputs.set(index, { output_type: "display_data", data, metadata: {} });
    model.send({ replaced: true });
  };
  const restoreOutputs = () => {
    const view = { [WIDGET_MIME_TYPE]: { version_major: 2, version_minor: 0, model_id: modelId } };
    const matches = findOutputs(notebook, modelId);
    for (const { outputs, index, output } of matches.filter(({ output }) => !output.data[WIDGET_MIME_TYPE])) {
      outputs.set(index, { ...output.toJSON(), data: { ...output.data, ...view }, metadata: {} });
      markStale();
    }
    // The page was reloaded before the output had been saved.
    const cell = matches.length ? null : [...notebook.cells].find(({ id }) => id === model.get("cell_id"));
    cell?.outputs?.add({ output_type: "display_data", data: view, metadata: {} });
  };

  trackers.set(modelId, tracker);
  model.on("change:state", markStale);
  model.on("change:final_output", applyFinalOutput);
  context.ready.then(restoreOutputs).then(applyFinalOutput);
  // Without a kernel no request is answered, and saving must not wait for one.
  const disconnect = () => {
    clearTimeout(idleTimer);
    tracker.updateSnapshot = () => null;
    context.sessionContext.statusChanged.disconnect(onKernelStatus);
  };
  const onKernelStatus = (_, status) => ["restarting", "autorestarting", "dead"].includes(status) && disconnect();
  context.sessionContext.statusChanged.connect(onKernelStatus);
  context.disposed.connect(() => clearTimeout(idleTimer));
  return disconnect;
}

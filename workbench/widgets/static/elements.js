// DOM helpers shared by all widgets. Text is always inserted as text nodes, never as markup.

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const html = (tag, attributes = {}, ...children) => populateNode(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const formatCount = (value) => Math.round(value).toLocaleString("en-US");
const range = (length) => Array.from({ length }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const unpackFloats = (view) => new Float32Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
const createImageUrl = (view) => URL.createObjectURL(new Blob([view], { type: "image/jpeg" }));

// Calls `onclick` for every click: for stepping, where rapid clicks are intended.
const createRepeatButton = (label, onclick) => html("button", { type: "button", onclick }, label);

// Calls `onclick` once for a double-click or a held Enter, and ignores clicks while the promise that it returns is pending.
function createButton(label, onclick) {
  const node = createRepeatButton(label, async (event) => {
    if (event.detail > 1 || node.ariaBusy) return;
    node.ariaBusy = "true";
    try {
      await onclick(event);
    } finally {
      node.ariaBusy = null;
    }
  });
  node.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  return node;
}

// Shows a JPEG, or nothing, in an img element, and revokes the previous object URL.
function showImage(image, view) {
  URL.revokeObjectURL(image.src);
  image.hidden = !view;
  if (view) image.src = createImageUrl(view);
}

const createFieldRows = (rows) => rows.map(([name, text]) => html("tr", {}, html("th", {}, html("span", {}, name)), html("td", {}, text)));
const showFields = (table, rows) => table.replaceChildren(...createFieldRows(rows));
const getColourClass = (index) => `wb-colour-${index % 8}`;
const createColouredText = (index, text) => html("span", { class: getColourClass(index) }, text);
const createMutedText = (text = "") => html("span", { class: "wb-muted" }, text);
const createButtonGroup = (...children) => html("span", { class: "wb-buttons" }, ...children);

// A widget's header: its type, and the name of its subject.
const createHeader = (widgetType, name, ...rest) =>
  html("header", {}, html("span", { class: "wb-title" }, name && createMutedText(`${widgetType} `), html("b", {}, name || widgetType)), ...rest);

// Calls `onKey` with the entry of `keys` for each key that is pressed while the widget itself has the focus.
function bindKeys(root, keys, onKey) {
  root.tabIndex = 0;
  root.dataset.lmSuppressShortcuts = true;
  root.addEventListener("keydown", (event) => {
    if (!(event.key in keys) || event.target !== root) return;
    event.preventDefault();
    event.stopPropagation(); // or JupyterLab handles the key too
    onKey(keys[event.key]);
  });
}

function formatNumber(value, digits = 3) {
  if (value == null || !Number.isFinite(value)) return "–";
  const magnitude = Math.abs(value);
  if (magnitude !== 0 && (magnitude < 1e-3 || magnitude >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  const [scale, unit] = magnitude >= 1e6 ? [1e6, "M"] : magnitude >= 1e4 ? [1e3, "k"] : [1, ""];
  return Number((value / scale).toPrecision(Math.max(digits, magnitude >= 1e3 && scale === 1 ? 4 : 0))) + unit;
}

function computeExtent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low <= high ? [low, high] : [0, 1];
}

const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

function getColour(value, [low, high]) {
  if (!Number.isFinite(value)) return "var(--wb-track)";
  const position = (high > low ? clamp((value - low) / (high - low), 0, 1) : 0.3) * (VIRIDIS.length - 1);
  const index = Math.min(Math.floor(position), VIRIDIS.length - 2);
  return `rgb(${VIRIDIS[index].map((from, channel) => Math.round(from + (VIRIDIS[index + 1][channel] - from) * (position - index)))})`;
}

function createColourKey([low, high]) {
  const stops = VIRIDIS.map((colour) => `rgb(${colour})`).join();
  const createSwatch = (background) => html("span", { style: `background: ${background}` });
  if (low === high) return html("div", { class: "wb-key" }, createSwatch(getColour(low, [low, high])), `all ${formatNumber(low)}`);
  return html("div", { class: "wb-key" }, formatNumber(low), createSwatch(`linear-gradient(to right, ${stops})`), formatNumber(high));
}

// A labelled slider. It calls `onChange` on release, or during a drag if `eager`; `set` is ignored during a drag.
function createSlider(label, onChange, { eager = false } = {}) {
  const input = html("input", { type: "range", "aria-label": label });
  const output = html("output");
  let scale = { low: 0, high: 1 };
  let isDragging = false;
  const isIntegerScale = () => scale.isInteger && !scale.log;
  const getValue = () => {
    if (isIntegerScale()) return Number(input.value);
    const { low, high, log, isInteger } = scale;
    const raw = log ? low * (high / low) ** (input.value / 200) : low + ((high - low) * input.value) / 200;
    return isInteger ? Math.round(raw) : Number(raw.toPrecision(log ? 2 : 3));
  };
  const showValue = (number) => (output.textContent = scale.isInteger ? formatCount(number) : formatNumber(number));
  input.addEventListener("pointerdown", () => (isDragging = true));
  for (const name of ["pointerup", "pointercancel", "blur"]) input.addEventListener(name, () => (isDragging = false));
  input.addEventListener("input", () => showValue(getValue()));
  input.addEventListener(eager ? "input" : "change", () => onChange(getValue()));
  const node = html("label", { class: "wb-slider" }, html("span", {}, label), input, output);
  node.set = (next) => {
    if (isDragging) return;
    const { low, high, log, value: current } = (scale = next);
    [input.min, input.max] = isIntegerScale() ? [low, high] : [0, 200];
    const fraction = log ? Math.log(current / low) / Math.log(high / low) : (current - low) / (high - low);
    input.value = isIntegerScale() ? current : 200 * (Number.isFinite(fraction) ? fraction : 0);
    input.disabled = Boolean(next.disabled);
    showValue(current);
  };
  return node;
}

function createSelect(label, options, onChange) {
  const select = html("select", { "aria-label": label, onchange: () => onChange(select.value) });
  select.append(...options.map((option) => html("option", {}, option)));
  return Object.assign(html("label", { class: "wb-choice" }, label, select), { select });
}

// Returns a function that sends a message to the kernel and resolves with the result, once the kernel has handled it.
function createRequester(model) {
  const resolvers = new Map();
  model.on("msg:custom", ({ request_id, result }) => {
    resolvers.get(request_id)?.(result);
    resolvers.delete(request_id);
  });
  return (message, buffers = []) =>
    new Promise((resolve) => {
      const request_id = Math.random().toString(36);
      resolvers.set(request_id, resolve);
      model.send({ ...message, request_id }, undefined, buffers);
    });
}

// `build(root, requestAction, state, abortSignal)` creates the elements once, and returns a function that draws a state.
// `requestAction(action, args, buffers)` resolves when the kernel has run the action.
function createWidget(build) {
  return {
    initialize: ({ model }) => trackOutputs(model),
    render({ model, el }) {
      const root = html("div", { class: "wb" });
      const errorNode = html("div", { class: "wb-error", role: "alert" }, model.get("problem"));
      const sendRequest = createRequester(model);
      const requestAction = (action, args = {}, buffers = []) => sendRequest({ action, arguments: args }, buffers);
      const abortController = new AbortController();
      el.append(root);
      const draw = build(root, requestAction, model.get("state"), abortController.signal);
      const redraw = () => draw(model.get("state"));
      const showError = () => {
        errorNode.textContent = model.get("problem");
        if (errorNode.textContent) errorNode.scrollIntoView({ block: "nearest" });
      };
      root.append(errorNode);
      model.on("change:state", redraw);
      model.on("change:problem", showError);
      redraw();
      model.send({ views: 1 });
      return () => {
        abortController.abort();
        model.off("change:state", redraw);
        model.off("change:problem", showError);
        model.send({ views: -1 });
      };
    },
  };
}

// Sends at most one request in 60 ms, each after the reply to the previous one, and always ends with the latest.
// A drag therefore cannot queue up work in the kernel. A lost reply delays the next request by 5 s.
function throttleRequests(send) {
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  let [latest, sending] = [null, false];
  return async (...args) => {
    latest = args;
    if (sending) return;
    sending = true;
    while (latest) {
      const reply = send(...latest);
      latest = null;
      await Promise.all([sleep(60), Promise.race([reply, sleep(5000)])]);
    }
    sending = false;
  };
}

const REPEAT_DELAY_MS = 250; // a shorter key press is a tap: exactly one step

// The kept episodes, newest first. A removed one stays listed, so that it can be restored.
function createEpisodeList(requestAction) {
  const node = html("div", { class: "wb-episodes" });
  let rendered = null;
  node.show = ({ episodes, removed }) => {
    const key = `${episodes.length} ${removed}`;
    if (key === rendered) return; // replacing a button on each step would lose its clicks
    rendered = key;
    const rows = episodes.map((episode, index) => {
      const isRemoved = removed.includes(index);
      const text = `Episode ${index}: ${formatCount(episode.steps)} step${episode.steps === 1 ? "" : "s"}, return ${episode.return}, ${episode.ending}`;
      const toggle = createButton(isRemoved ? "Restore" : "Remove", () => requestAction(isRemoved ? "restore_episode" : "remove_episode", { index }));
      return html("div", { class: "wb-row" }, toggle, html(isRemoved ? "s" : "span", {}, text));
    });
    node.replaceChildren(...rows.reverse());
  };
  return node;
}

// Each key press sends one step. Further steps (held keys, or the idle action) follow the page's clock, and each is
// sent only after a reply, so a busy kernel lowers the frame rate and never queues up automatic steps.
export default createWidget((root, requestAction, initialState, abortSignal) => {
  const heldKeys = new Map(); // physical key -> { name, repeats }, oldest first
  const episodeList = createEpisodeList(requestAction);
  let [state, fps, isPlaying, isWaiting, timer, nextStepTime] = [initialState, initialState.fps, false, false, null, 0];

  const frame = html("img", { alt: "the env", draggable: false });
  const badge = html("span", { class: "wb-badge" });
  const [hint, kept, fieldTable] = [html("p", { class: "wb-hint" }), createMutedText(), html("table")];
  const finishEpisode = (action) => (pause(), requestAction(action), root.focus({ preventScroll: true }));
  const [keep, discard] = [createButton("Keep", () => finishEpisode("keep")), createButton("Discard", () => finishEpisode("discard"))];
  const speed = createSlider("steps a second", (value) => ((fps = value), root.focus({ preventScroll: true })));
  const legend = initialState.legend.map(([keys, action]) => html("span", {}, html("kbd", {}, keys), ` ${action}`));
  speed.set({ low: 1, high: Math.max(60, fps), value: fps, isInteger: true });
  root.tabIndex = 0;
  root.classList.add("wb-recorder");
  root.dataset.lmSuppressShortcuts = true;
  root.append(
    createHeader("Recorder", initialState.title, badge, kept, createButtonGroup(keep, discard)),
    html(
      "div",
      { class: "wb-columns" },
      html("div", { class: "wb-frame" }, frame),
      html("div", { class: "wb-wide" }, hint, html("div", { class: "wb-row" }, legend), fieldTable, speed, episodeList),
    ),
  );

  function sendStep() {
    [isWaiting, nextStepTime] = [true, performance.now() + 1000 / fps];
    requestAction("press", { keys: [...heldKeys.values()].map((key) => key.name) });
  }

  function scheduleStep() {
    clearTimeout(timer);
    const mayBeTap = [...heldKeys.values()].some((key) => !key.repeats);
    if (!isPlaying || isWaiting || mayBeTap || !(heldKeys.size || state.has_idle_action)) return;
    if (performance.now() < nextStepTime) timer = setTimeout(scheduleStep, nextStepTime - performance.now());
    else sendStep();
  }

  function pause() {
    isPlaying = false;
    heldKeys.clear();
    drawStatus();
  }

  function drawStatus() {
    const focused = root.contains(document.activeElement);
    badge.textContent = state.ending || (isPlaying ? "recording" : state.steps ? "paused" : "ready");
    badge.dataset.status = isPlaying ? "running" : state.steps ? "paused" : "";
    if (state.ending) hint.textContent = "Enter keeps this episode, and Backspace discards it.";
    else if (isPlaying) hint.textContent = state.has_idle_action ? "Escape pauses." : "The env waits for each key.";
    else hint.textContent = focused ? "Press one of these keys to play." : "Click here, then press one of these keys.";
  }

  const getKeyName = (event) => (event.key === " " ? "space" : event.key.toLowerCase());
  const getPhysicalKey = (event) => event.code || getKeyName(event); // `key` changes if Shift goes down before the release
  root.addEventListener("keydown", (event) => {
    const name = getKeyName(event);
    const command = { enter: () => finishEpisode("keep"), backspace: () => finishEpisode("discard"), escape: pause }[name];
    if (event.target !== root) return;
    if (event.ctrlKey || event.metaKey || event.altKey) return pause(); // a shortcut may swallow the keyup of held keys
    if (!command && !state.keys.includes(name)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.repeat) return;
    if (command) return event.shiftKey ? pause() : command(); // Shift+Enter is Jupyter's run-cell shortcut, so it must not keep the episode
    const key = { name, repeats: false };
    heldKeys.delete(getPhysicalKey(event));
    heldKeys.set(getPhysicalKey(event), key);
    setTimeout(() => ((key.repeats = true), scheduleStep()), REPEAT_DELAY_MS);
    isPlaying = !state.ending;
    drawStatus();
    sendStep();
  });
  root.addEventListener("keyup", (event) => (heldKeys.delete(getPhysicalKey(event)), scheduleStep()));
  root.addEventListener("focus", drawStatus);
  root.addEventListener("blur", () => setTimeout(pause));
  abortSignal.addEventListener("abort", () => (pause(), clearTimeout(timer), URL.revokeObjectURL(frame.src)));

  return (next) => {
    if (next.response_count !== state.response_count) isWaiting = false;
    state = next;
    showImage(frame, state.frame);
    const mean = sum(state.kept) / state.kept.length;
    kept.textContent = `${state.kept.length} kept${state.kept.length ? `, mean return ${formatNumber(mean, 4)}` : ""}`;
    episodeList.show(state);
    keep.disabled = discard.disabled = state.steps === 0;
    showFields(fieldTable, [["steps", formatCount(state.steps)], ["return", state.return], ["observation", state.obs]]);
    state.ending ? pause() : drawStatus();
    scheduleStep();
  };
});

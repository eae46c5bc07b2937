// Bars for one policy diagnostic. With a spread they mark a point and a range; otherwise they fill up to the value.
function createDiagnosticBars(diagnostic) {
  const [values, low, high] = [diagnostic.values, diagnostic.low, diagnostic.high].map(unpackFloats);
  const spread = diagnostic.spread && unpackFloats(diagnostic.spread);
  const size = diagnostic.labels.length;
  const rows = diagnostic.labels.map(() => ({ band: html("i"), needle: html("b"), text: html("output") }));
  const nodes = rows.map(({ band, needle: marker, text }, index) =>
    html("div", { class: "wb-bar" }, html("span", {}, diagnostic.labels[index]), html("div", {}, band, spread && marker), text),
  );
  const node = html("section", {}, html("b", {}, diagnostic.title), html("div", { class: "wb-bars" }, nodes));
  node.show = (step) => {
    const stepValues = values.subarray(step * size, (step + 1) * size);
    rows.forEach(({ band, needle: marker, text }, index) => {
      const toPercent = (value) => 100 * clamp((value - low[index]) / (high[index] - low[index] || 1), 0, 1);
      const first = 2 * (step * size + index);
      const [from, to] = spread ? [toPercent(spread[first]), toPercent(spread[first + 1])] : [0, toPercent(stepValues[index]) || 0];
      band.style.cssText = `left: ${from}%; width: ${to - from}%`;
      marker.style.left = `${toPercent(stepValues[index])}%`;
      text.textContent = Number.isNaN(stepValues[index]) ? "illegal" : formatNumber(stepValues[index], 4);
      nodes[index].classList.toggle("wb-best", diagnostic.chosen?.[step] === index);
    });
  };
  return node;
}

// A column for the probability of each label, scaled to the largest at the current step.
function createHistogram({ title, labels, values }) {
  const [probabilities, size] = [unpackFloats(values), labels.length];
  const columns = labels.map(() => html("i"));
  const mean = createMutedText("");
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((fraction) => createMutedText(formatNumber(+labels[0] + fraction * (labels.at(-1) - labels[0]), 3)));
  const node = html("section", { class: "wb-distribution" }, html("b", {}, title), mean, html("div", {}, columns), html("footer", {}, ticks));
  node.show = (step) => {
    const stepValues = probabilities.subarray(step * size, (step + 1) * size);
    const largest = Math.max(...stepValues);
    columns.forEach((column, index) => {
      column.style.height = `${(100 * stepValues[index]) / largest}%`;
      column.title = `P(${labels[index]}) = ${formatNumber(stepValues[index], 3)}`;
    });
    mean.textContent = ` of the greedy action, mean ${formatNumber(sum(stepValues.map((value, index) => value * labels[index])), 4)}`;
  };
  return node;
}

export default createWidget((root, requestAction, state, abortSignal) => {
  const rewards = unpackFloats(state.rewards);
  const urls = state.frames.map(createImageUrl);
  const last = Math.max(urls.length, rewards.length) - 1;
  let [currentStep, timer] = [0, null];

  const frame = urls.length ? html("img", { alt: "the env" }) : html("p", { class: "wb-muted" }, "This env does not draw itself.");
  const play = createButton("Play", () => (timer === null ? startPlayback() : stopPlayback()));
  const speed = createSelect("speed", ["0.25×", "1×", "4×"], () => timer !== null && startPlayback());
  const scrubber = createSlider("step", (value) => (stopPlayback(), showStep(value)), { eager: true });
  const fieldTable = html("table");
  const diagnostics = state.readings.map((diagnostic) => (diagnostic.isHistogram ? createHistogram : createDiagnosticBars)(diagnostic));
  const chart = createLineChart("reward", 84);
  speed.select.value = "1×";
  root.classList.add("wb-player");
  root.append(
    createHeader("Episode", state.title, createMutedText(`return ${formatNumber(sum(rewards), 4)} in ${formatCount(rewards.length)} steps, ${state.ending}`)),
    html("div", { class: "wb-row" }, play, scrubber, speed), // above the fields, whose height changes during playback
    html("div", { class: "wb-columns" }, html("div", { class: "wb-frame" }, frame), html("div", { class: "wb-wide" }, diagnostics, fieldTable, chart)),
  );

  function showStep(to) {
    currentStep = clamp(to, 0, last);
    const isOver = currentStep >= rewards.length;
    if (urls.length) frame.src = urls[currentStep];
    scrubber.set({ low: 0, high: last, value: currentStep, isInteger: true });
    for (const diagnostic of diagnostics) {
      diagnostic.show(Math.min(currentStep, rewards.length - 1));
      diagnostic.style.opacity = isOver ? 0.3 : 1;
    }
    const rows = {
      observation: isOver ? "the episode is over" : state.obs[currentStep],
      action: isOver ? "–" : state.actions[currentStep],
      reward: formatNumber(rewards[currentStep], 4),
      "return so far": formatNumber(sum(rewards.subarray(0, currentStep + 1)), 4),
    };
    showFields(fieldTable, Object.entries(rows));
    chart.show({ series: [{ x: range(rewards.length), y: rewards }], span: [0, last], marks: [{ x: currentStep }] });
  }

  function stopPlayback() {
    clearInterval(timer);
    [timer, play.textContent] = [null, "Play"];
  }

  function startPlayback() {
    stopPlayback();
    if (currentStep === last) showStep(0);
    const [startTime, from, fps] = [performance.now(), currentStep, state.fps * parseFloat(speed.select.value)];
    play.textContent = "Pause";
    timer = setInterval(() => {
      showStep(from + Math.floor(((performance.now() - startTime) / 1000) * fps));
      if (currentStep === last) stopPlayback();
    }, Math.max(16, 500 / fps));
  }

  bindKeys(root, { ArrowLeft: -1, ArrowRight: 1, " ": 0 }, (offset) => (offset ? (stopPlayback(), showStep(currentStep + offset)) : play.click()));
  abortSignal.addEventListener("abort", () => (stopPlayback(), urls.forEach((url) => URL.revokeObjectURL(url))));
  return () => showStep(currentStep);
});

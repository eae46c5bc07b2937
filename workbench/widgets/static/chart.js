// A line chart with axes, smoothing, marks and hover.

// Returns about `targetCount` round tick values between `low` and `high`, and at least two.
function computeTicks(low, high, targetCount) {
  const roughSpacing = (high - low) / Math.max(targetCount, 1);
  const power = 10 ** Math.floor(Math.log10(roughSpacing));
  const spacing = power * [1, 2, 5, 10].find((factor) => factor * power >= roughSpacing * 0.999);
  const first = Math.ceil(low / spacing);
  const tickCount = clamp(Math.floor(high / spacing + 1e-9) - first + 1, 0, 20);
  return tickCount < 2 ? computeTicks(low, high, targetCount + 1) : range(tickCount).map((index) => (first + index) * spacing);
}

// The mean of a trailing window that covers up to a fifth of the curve.
function computeMovingAverage(values, amount) {
  const width = 1 + Math.round((amount * values.length) / 5);
  let sum = 0;
  return Array.from(values, (value, index) => {
    sum += value - (index >= width ? values[index - width] : 0);
    return sum / Math.min(index + 1, width);
  });
}

// The value of the polyline at `x`, or NaN outside its range. `line.x` is ascending.
function interpolateValue(line, x) {
  const index = line.x.findIndex((value) => value >= x);
  if (line.x[index] === x) return line.y[index];
  if (index < 1) return NaN;
  const fraction = (x - line.x[index - 1]) / (line.x[index] - line.x[index - 1]);
  return line.y[index - 1] + fraction * (line.y[index] - line.y[index - 1]);
}

// The caption shows the values under the pointer or, if `latest`, the last values.
function createLineChart(title, height, { xLabel = "", log = false, emptyText = "no data yet", latest = false, named = true } = {}) {
  const name = html("b", { title }, title);
  const readout = html("span", { class: "wb-readout" });
  const legend = html("span", { class: "wb-legend" });
  const canvas = svg("svg", { height, role: "img", "aria-label": title });
  const node = html("figure", { class: "wb-chart" }, html("figcaption", {}, name, legend, readout), canvas);
  let chartData = { series: [] };
  let pointer = null;
  let drawCursor = () => {};

  function draw() {
    const { series, marks = [], span, smoothing = 0, labelMarks = false } = chartData;
    const width = canvas.clientWidth || 300;
    const box = { left: 46, right: width - 16, top: 6, bottom: height - (xLabel ? 32 : 20) };
    const lines = series.map((line, colour) => ({ colour, ...line, smooth: computeMovingAverage(line.y, line.exact ? 0 : smoothing) }));
    const transform = log ? Math.log10 : (value) => value;
    const [x0, end] = span ?? computeExtent(lines.flatMap((line) => [...line.x]));
    const x1 = end > x0 ? end : x0 + 1;
    const [low, high] = computeExtent(lines.flatMap((line) => Array.from(line.y, transform)));
    const margin = high - low > 1e-6 * Math.abs(high) ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
    const [y0, y1] = low === 0 && high === 0 && !log ? [-0.06, 1.06] : [low - margin, high + margin];
    const toPixelX = (x) => box.left + ((x - x0) / (x1 - x0)) * (box.right - box.left);
    const toPixelY = (y) => box.bottom - ((y - y0) / (y1 - y0)) * (box.bottom - box.top);
    const formatPoints = (x, y) => Array.from(x, (value, i) => `${toPixelX(value).toFixed(1)},${toPixelY(transform(y[i])).toFixed(1)}`).join(" ");
    const createVerticalLine = (x, className) => svg("line", { class: className, x1: toPixelX(x), x2: toPixelX(x), y1: box.top, y2: box.bottom });
    const createLabel = (x, y, anchor, text, className = "") => svg("text", { x, y, "text-anchor": anchor, class: className }, text);
    const isEmpty = lines.every((line) => line.x.length === 0);
    const digits = clamp(Math.ceil(Math.log10(Math.max(Math.abs(y0), Math.abs(y1)) / (y1 - y0))) + 2, 3, 6);
    const cursor = svg("g");
    const yTicks = isEmpty ? [] : computeTicks(y0, y1, height / 36);
    const xTicks = isEmpty ? [] : computeTicks(x0, x1, width / 80).filter(Number.isInteger);

    canvas.replaceChildren(
      ...yTicks.flatMap((y) => [
        svg("line", { class: "wb-grid", x1: box.left, x2: box.right, y1: toPixelY(y), y2: toPixelY(y) }),
        createLabel(box.left - 5, toPixelY(y) + 3, "end", log ? formatNumber(10 ** y, 2) : formatNumber(y, digits)),
      ]),
      ...xTicks.map((x) => createLabel(toPixelX(x), box.bottom + 14, "middle", formatNumber(x))),
      svg("line", { class: "wb-axis", x1: box.left, x2: box.right, y1: box.bottom, y2: box.bottom }),
      createLabel((box.left + box.right) / 2, height - 3, "middle", xLabel),
      createLabel((box.left + box.right) / 2, height / 2, "middle", isEmpty ? emptyText : ""),
      ...marks.flatMap((mark, index) => {
        const isNearRightEdge = toPixelX(mark.x) > box.right - 110;
        const position = [toPixelX(mark.x) + (isNearRightEdge ? -4 : 4), box.bottom - 6 - 13 * (index % 5), isNearRightEdge ? "end" : "start"];
        return [createVerticalLine(mark.x, "wb-mark"), createLabel(...position, labelMarks ? mark.label : "", "wb-mark-label")];
      }),
      ...lines.map((line) =>
        svg(
          "g",
          { class: `wb-series ${getColourClass(line.colour)}`, "data-points": line.x.length },
          svg("polyline", { class: "wb-raw", points: formatPoints(line.x, line.y) }),
          svg("polyline", { points: formatPoints(line.x, line.smooth) }),
          line.x.length === 1 ? svg("circle", { cx: toPixelX(line.x[0]), cy: toPixelY(transform(line.y[0])), r: 2.5 }) : null,
        ),
      ),
      cursor,
    );
    legend.replaceChildren(...(named && lines.length > 1 ? lines : []).map((line) => createColouredText(line.colour, `● ${line.name}`)));

    drawCursor = () => {
      const nonEmptyLines = lines.filter((line) => line.x.length);
      const colourText = (line, text) => (lines.length > 1 ? createColouredText(line.colour, `${text} `) : `${text} `);
      if (pointer === null || !nonEmptyLines.length) {
        cursor.replaceChildren();
        readout.replaceChildren(...(latest ? nonEmptyLines : []).map((line) => colourText(line, formatNumber(line.smooth.at(-1)))));
        return;
      }
      // The cursor snaps to the nearest point of any line, and each line that reaches that x is read there.
      const getDistance = (x) => Math.abs(toPixelX(x) - pointer);
      const x = nonEmptyLines.flatMap((line) => [...line.x]).reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
      const samples = nonEmptyLines.map((line) => ({ line, y: interpolateValue(line, x) })).filter(({ y }) => Number.isFinite(transform(y)));
      cursor.replaceChildren(createVerticalLine(x, "wb-axis"), ...samples.map(({ y }) => svg("circle", { cx: toPixelX(x), cy: toPixelY(transform(y)), r: 3 })));
      readout.replaceChildren(...samples.map(({ line, y }) => colourText(line, (line.prefix ?? "") + formatNumber(y, 4))), `at ${formatCount(x)}`);
    };
    drawCursor();
  }

  canvas.addEventListener("pointermove", (event) => {
    pointer = event.clientX - canvas.getBoundingClientRect().left;
    drawCursor();
  });
  canvas.addEventListener("pointerleave", () => {
    pointer = null;
    drawCursor();
  });
  new ResizeObserver(draw).observe(canvas);
  node.show = (next) => {
    chartData = next;
    name.textContent = name.title = next.title ?? title;
    draw();
  };
  return node;
}

const unpackCurve = ({ name, x, y }) => ({ name, x: unpackFloats(x), y: unpackFloats(y) });

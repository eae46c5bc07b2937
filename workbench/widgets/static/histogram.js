// Bar charts and histograms.

const BAR_PIXELS = 64;

// A bar chart. `series` holds one list of heights in [-1, 1] for each colour.
function createBarChart(series, label, signed) {
  const [size, zero] = [series[0].length, signed ? 30 : 60];
  const width = 0.84 / series.length;
  const bars = series.flatMap((heights, colour) =>
    Array.from(heights, (height, index) => {
      const length = Math.max(Math.abs(height) * zero, 0.5);
      const position = { x: index + 0.08 + colour * width, y: height > 0 ? zero - length : zero - (signed ? 0 : length) };
      return svg("rect", { ...position, width, height: length, class: getColourClass(colour) }, svg("title", {}, label(index, colour)));
    }),
  );
  return svg("svg", { class: "wb-columns-chart", viewBox: `0 0 ${size} 60`, preserveAspectRatio: "none" }, bars);
}

function createHistogram({ title, centres, shares }, names) {
  const maxShare = Math.max(...shares.flat());
  const label = (index, colour) => `${names[colour]} at ${formatNumber(centres[index])}: ${formatNumber(100 * shares[colour][index])}%`;
  const tickValues = centres.length <= 10 ? centres : [centres[0], centres[centres.length >> 1], centres.at(-1)];
  const className = tickValues === centres ? "wb-ticks wb-each" : "wb-ticks";
  const ticks = tickValues.map((value) => html("span", {}, formatNumber(Math.abs(value) < 1e-9 ? 0 : value, 2)));
  return html(
    "section",
    { style: `max-width: ${centres.length * BAR_PIXELS}px` },
    html("b", {}, title),
    createBarChart(shares.map((share) => share.map((value) => value / maxShare)), label, false),
    html("div", { class: className }, ticks),
  );
}

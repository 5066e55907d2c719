// A bar for each day. Widths are percentages, so the chart stretches and its text does not.

import { html, svg } from "./dom.js";
import { compact, day, number } from "./format.js";

const [TOP, BASE, HEIGHT] = [8, 128, 152];

/** `series` are stacked. Each is `{field, label}`, and `days` have those fields and a `date`. */
export function barChart(title, days, series) {
  const sum = (one) => series.reduce((total, { field }) => total + one[field], 0);
  const peak = days.reduce((best, one) => (sum(one) > sum(best) ? one : best));
  const top = roundUp(sum(peak));
  const y = (value) => BASE - (value / top) * (BASE - TOP);
  const slot = 100 / days.length;

  const bars = days.filter(sum).map((one) => {
    const x = `${(days.indexOf(one) + 0.15) * slot}%`;
    let below = 0;
    const parts = series.map(({ field }, index) => {
      const height = one[field] && Math.max(BASE - y(one[field]), 1);
      below += height;
      const width = `${slot * 0.7}%`;
      return svg("rect", { class: `series-${index}`, x, y: BASE - below, width, height });
    });
    const amounts = series.map(({ field, label }) => `${label} ${number(one[field])}`);
    return svg("g", null, svg("title", null, `${day(one.date)}: ${amounts.join(", ")}`), parts);
  });
  const grid = [0, top / 2, top].map((value) => [
    svg("line", { x1: 0, x2: "100%", y1: y(value), y2: y(value) }),
    svg("text", { x: -8, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
  ]);
  const ends = [
    svg("text", { x: 0, y: HEIGHT - 4 }, day(days[0].date)),
    svg("text", { x: "100%", y: HEIGHT - 4, "text-anchor": "end" }, day(days.at(-1).date)),
  ];

  const most = sum(peak) ? `The most was ${number(sum(peak))}, on ${day(peak.date)}.` : "None.";
  const attributes = { height: HEIGHT, role: "img", "aria-label": `${title}. ${most}` };
  return html(
    "figure",
    { class: "panel chart" },
    html("figcaption", null, html("h2", null, title), series.length > 1 && series.map(legendItem)),
    svg("svg", attributes, grid, bars, ends),
  );
}

const legendItem = ({ label }, index) => html("span", { class: `legend series-${index}` }, label);

/** The next round number whose half is whole too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= value);
}

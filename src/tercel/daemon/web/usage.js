// The usage view: totals, charts by day, and the same figures as tables.

import { announce } from "./announce.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { byId, fill, html } from "./dom.js";
import { day, number } from "./format.js";
import { empty, explain, inWords, notice } from "./notice.js";

const DAY_MILLISECONDS = 86_400_000;
const AMOUNTS = [
  { field: "requests", label: "Requests" },
  { field: "tool_calls", label: "Tool calls" },
  { field: "tokens_in", label: "Tokens in" },
  { field: "tokens_out", label: "Tokens out" },
];
const COUNTED =
  "A request is one message from any client, with its approvals. Only calls that ran are counted.";

export class Usage {
  constructor() {
    byId("span").addEventListener("change", () => this.refresh());
  }

  show() {
    document.title = "Usage · tercel";
    this.refresh();
  }

  async refresh() {
    const span = byId("span").value;
    const content = await get("stats", { days: span }).then(
      (stats) => figures(stats, Number(span)),
      (error) => {
        announce(inWords(error));
        return notice(explain(error), () => this.refresh());
      },
    );
    if (span === byId("span").value) fill(byId("figures"), content);
  }

  focus() {
    byId("usage-title").focus();
  }
}

function figures({ days, models }, span) {
  if (!days.length) return empty("No use in this period", "Chats from every client count here.");
  const calendar = everyDay(days, span);
  const totals = AMOUNTS.map(({ field, label }) => {
    const total = number(days.reduce((sum, one) => sum + one[field], 0));
    return html("div", { class: "panel" }, html("dt", null, label), html("dd", null, total));
  });
  return [
    html("dl", { class: "totals" }, totals),
    html("p", { class: "facts" }, COUNTED),
    html(
      "div",
      { class: "charts" },
      barChart("Requests", calendar, AMOUNTS.slice(0, 1)),
      barChart("Tool calls", calendar, AMOUNTS.slice(1, 2)),
      barChart("Tokens", calendar, AMOUNTS.slice(2)),
    ),
    table(
      "By day, in UTC",
      ["Day", ...AMOUNTS.map(({ label }) => label)],
      days.toReversed().map((one) => [day(one.date), ...AMOUNTS.map(({ field }) => one[field])]),
    ),
    table("By model", ["Model", "Requests"], models.map((one) => [one.model, one.requests])),
  ];
}

/** The daemon lists only the days that had use. */
function everyDay(days, span) {
  const used = new Map(days.map((one) => [one.date, one]));
  const idle = Object.fromEntries(AMOUNTS.map(({ field }) => [field, 0]));
  const last = Math.max(Date.now(), Date.parse(days.at(-1).date));
  return Array.from({ length: span }, (_, index) => {
    const date = new Date(last - (span - 1 - index) * DAY_MILLISECONDS).toISOString().slice(0, 10);
    return used.get(date) ?? { date, ...idle };
  });
}

function table(caption, headings, rows) {
  const head = html("tr", null, headings.map((text) => html("th", { scope: "col" }, text)));
  const body = rows.map(([name, ...amounts]) => {
    const cells = amounts.map((amount) => html("td", null, number(amount)));
    return html("tr", null, html("th", { scope: "row" }, name), cells);
  });
  const parts = [html("caption", null, caption), html("thead", null, head), html("tbody", null, body)];
  return html("div", { class: "panel" }, html("table", { class: `columns-${headings.length}` }, parts));
}

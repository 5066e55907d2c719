// One call as a card: its arguments, what came of it, the confidence and the guards' verdicts.

import { agent } from "./agent.js";
import { button, fill, html, icon } from "./dom.js";
import { exact, latency, number, percent, shorten } from "./format.js";
import { ruleInWords, verdictList } from "./verdicts.js";

const STATES = {
  waiting: { label: "Needs approval", symbol: "pause", tone: "warn" },
  running: { label: "Running", symbol: "busy", tone: "plain" },
  handed: { label: "Handed to a client", symbol: "next", tone: "plain" },
  done: { label: "Done", symbol: "check", tone: "good" },
  denied: { label: "Denied", symbol: "blocked", tone: "plain" },
  blocked: { label: "Blocked", symbol: "blocked", tone: "bad" },
  withheld: { label: "Result withheld", symbol: "blocked", tone: "warn" },
  failed: { label: "Failed", symbol: "alert", tone: "bad" },
  skipped: { label: "Not run", symbol: "blocked", tone: "plain" },
  interrupted: { label: "May have run", symbol: "alert", tone: "warn" },
};
const PREVIEW = { characters: 600, lines: 10 };

/**
 * `call.state` is `waiting`, `running`, `handed` or `interrupted`; a settled call has none.
 * `verdicts` are the whole turn's. `control` goes before the name.
 */
export function callCard(call, { verdicts, confidence, control }) {
  const own = verdicts.filter((verdict) => verdict.call_id === call.id);
  const state = call.state ?? outcomeOf(call, own);
  const { label, symbol, tone } = STATES[state];
  const rule = state === "waiting" && own.findLast(ruleInWords);
  const others = own.filter((verdict) => verdict !== rule);
  const facts = [confidenceNote(confidence), call.latency_ms ? latency(call.latency_ms) : null];
  return html(
    "div",
    { class: "call", role: "group", "aria-label": `Call to ${call.name}` },
    html(
      "div",
      { class: "call-head" },
      control,
      html("code", { class: "call-name" }, call.name),
      html("span", { class: `call-state ${tone}` }, icon(symbol), label),
      html("span", { class: "facts" }, facts.map((fact) => fact && html("span", null, fact))),
    ),
    html(
      "dl",
      { class: "call-body" },
      row("Arguments", argumentList(call.arguments)),
      outcomeRow(rule ? { reason: ruleInWords(rule) } : call, state),
      others.length > 0 && row("Guards", verdictList(others)),
    ),
  );
}

function confidenceNote(confidence) {
  if (typeof confidence !== "number") return null;
  const title = "That of the turn's least sure decision";
  return html("span", { title }, `${percent(confidence)} confidence`);
}

function outcomeOf({ error }, verdicts) {
  if (!error) return "done";
  if (error.code === "E_INTERRUPTED") return "interrupted";
  if (error.code === "E_NOT_RUN") return "skipped";
  if (error.code !== "E_BLOCKED") return "failed";
  const acted = verdicts.filter((verdict) => !verdict.observed);
  const block = acted.find((verdict) => verdict.action === "block");
  if (block) return block.side === "result" ? "withheld" : "blocked";
  return acted.some((verdict) => verdict.action === "ask") ? "denied" : "blocked";
}

const row = (name, ...value) => [html("dt", null, name), html("dd", null, value)];

/** Never shortened: they are what a person approves. */
function argumentList(values) {
  const items = Object.entries(values).map(([name, value]) => {
    const label = html("span", { class: "argument-name" }, exact(name).slice(1, -1), "=");
    return html("li", null, label, html("bdi", { dir: "ltr" }, exact(value)));
  });
  if (!items.length) return html("span", { class: "muted" }, "None");
  return html("ul", { class: "arguments" }, items);
}

function outcomeRow({ result, error, reason }, state) {
  if (state === "waiting") return reason ? row("Reason", reason) : null;
  if (state === "interrupted") return row("Result", "Unknown. The call may have had its effect.");
  if (state === "running" || state === "handed") return null;
  if (state === "failed") return row("Error", unchecked(`${error.code}: ${error.message}`));
  if (error) return row("Reason", preview(error.message));
  return row("Result", unchecked(result && typeof result === "string" ? result : exact(result)));
}

/** A tool's own words pass no output guard, so where there is one they are shown only on request. */
function unchecked(text) {
  if (!agent.guards_output) return preview(text);
  const reveal = () => fill(place, preview(text)).focus();
  const place = html("div", { tabindex: -1 }, button("Show it, unchecked by guards", reveal, "link"));
  return place;
}

function preview(text) {
  const start = shorten(text, PREVIEW.characters).split("\n", PREVIEW.lines).join("\n");
  const shown = html("div", { class: "result", dir: "auto" }, start);
  if (start === text) return shown;
  const more = `Show all ${number(text.length)} characters`;
  const toggle = button(more, () => expand(toggle.textContent === more), "link");
  function expand(isWhole) {
    fill(shown, isWhole ? text : start);
    fill(toggle, isWhole ? "Show less" : more);
  }
  return [shown, toggle];
}

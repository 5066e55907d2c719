// The guards' verdicts, in words.

import { html } from "./dom.js";

const ACTIONS = {
  allow: { verb: "allowed", tone: "plain" },
  ask: { verb: "wanted approval for", tone: "warn" },
  block: { verb: "blocked", tone: "bad" },
  respond: { verb: "answered", tone: "warn" },
  rewrite: { verb: "rewrote", tone: "warn" },
};
const SIDES = { input: "the message", output: "the reply", call: "the call", result: "the result" };
// The daemon's own rules are reported as if they were guards, under names that nobody chose.
const RULES = {
  "autonomy supervised": "This chat asks before calls with side effects.",
  "provenance untrusted_result": "An earlier result came from outside, and may have prompted this call.",
};

/** Why one of the daemon's own rules asked for approval, if that is what `verdict` is. */
export const ruleInWords = ({ orbital, reason }) => RULES[`${orbital} ${reason}`];

export function verdictList(verdicts) {
  return html("ul", { class: "verdicts", "aria-label": "Guard verdicts" }, verdicts.map(item));
}

function item(verdict) {
  if (ruleInWords(verdict)) return html("li", { class: "chip plain" }, ruleInWords(verdict));
  const { orbital, side, action, reason, observed } = verdict;
  const { verb, tone } = ACTIONS[action] ?? { verb: action, tone: "plain" };
  const words = `${observed && action !== "allow" ? "would have " : ""}${verb} ${SIDES[side]}`;
  return html(
    "li",
    { class: `chip ${observed ? "plain" : tone}` },
    html("strong", null, orbital),
    ` ${words}`,
    reason ? [": ", html("bdi", null, reason)] : null,
  );
}

// The guards' verdicts, in words.

import { html } from "./dom.js";

const ACTIONS = {
  allow: { verb: "allowed", tone: "plain" },
  ask: { verb: "asked about", tone: "warn" },
  block: { verb: "blocked", tone: "bad" },
  respond: { verb: "answered", tone: "warn" },
  rewrite: { verb: "rewrote", tone: "warn" },
};
const SIDES = { input: "the message", output: "the reply", call: "the call", result: "the result" };

export function verdictList(verdicts) {
  return html("ul", { class: "verdicts", "aria-label": "Guard verdicts" }, verdicts.map(item));
}

function item({ orbital, side, action, reason, observed }) {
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

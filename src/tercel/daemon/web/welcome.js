// What an empty chat shows: the agent's tools, and their examples to start from.

import { button, html } from "./dom.js";
import { count, shorten } from "./format.js";
import { empty } from "./notice.js";

const MAX_EXAMPLES = 4;
const MAX_UNFOLDED_TOOLS = 8;
const MAX_DESCRIPTION_CHARACTERS = 160;
const TITLE = "What should the agent do?";

/** `onExample` gets the text of the example that was chosen. */
export function welcome({ tools }, onExample) {
  if (!tools.length) return empty(TITLE, "It has no tools, so it can only answer in words.");
  // Each tool's first example comes before any tool's second.
  const ranked = tools.flatMap(({ examples }) => examples.map((text, rank) => ({ text, rank })));
  const examples = ranked
    .sort((a, b) => a.rank - b.rank)
    .slice(0, MAX_EXAMPLES)
    .map(({ text }) => html("li", null, button(html("bdi", null, text), () => onExample(text))));
  return html(
    "div",
    { class: "welcome" },
    empty(TITLE, "It acts only through its tools, and each call shows here with its result."),
    examples.length > 0 && html("ul", { class: "examples", "aria-label": "Examples" }, examples),
    html(
      "details",
      { class: "panel", open: tools.length <= MAX_UNFOLDED_TOOLS },
      html("summary", null, count(tools.length, "tool")),
      html("dl", null, tools.map(describe)),
    ),
  );
}

function describe({ name, description, side_effects }) {
  const mark = side_effects && html("span", { class: "chip plain" }, "Side effects");
  return [
    html("dt", null, html("code", null, name), mark),
    html("dd", { dir: "auto" }, shorten(description, MAX_DESCRIPTION_CHARACTERS)),
  ];
}

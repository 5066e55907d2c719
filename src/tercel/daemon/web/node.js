// One node of the memory to read: its text, its labels and its edges.

import { button, html, icon } from "./dom.js";
import { sentence } from "./format.js";
import { nameOf } from "./graph.js";

const INWARD = {
  supersedes: "Superseded by",
  caused_by: "Caused",
  led_to: "Came from",
  learned_in: "Taught",
  part_of: "Includes",
  relates_to: "Relates to",
  depends_on: "Needed by",
  touches: "Touched by",
};

/** `around` is a graph of the node `id` and its neighbours. */
export function nodeDetails(id, around, { select, correct, forget, erase, close }) {
  const nodes = new Map(around.nodes.map((one) => [one.id, one]));
  const node = nodes.get(id);
  const style = { dateStyle: "medium", timeStyle: "short" };
  const labels = Object.entries({
    Summary: node.summary,
    Tags: node.tags.join(", "),
    Project: node.project,
    Agent: node.agent,
    Session: node.session,
    Added: new Date(node.created_at).toLocaleString(undefined, style),
  }).filter(([, text]) => text);
  const edges = around.edges
    .filter((edge) => edge.from_id === id || edge.to_id === id)
    .map(({ from_id, to_id, type }) => {
      const outward = sentence(type.replaceAll("_", " "));
      const [words, other] = from_id === id ? [outward, to_id] : [INWARD[type], from_id];
      const link = button(html("bdi", null, nameOf(nodes.get(other))), () => select(other), "link");
      return html("li", null, html("span", { class: "muted" }, words ?? `${outward}, from`), link);
    });
  const closer = { type: "button", class: "button quiet square", "aria-label": "Close" };
  return [
    html(
      "header",
      null,
      html("h2", { id: "node-title", tabindex: -1 }, sentence(node.type)),
      node.superseded && html("span", { class: "chip warn" }, "Superseded"),
      html("button", { ...closer, onclick: close }, icon("close")),
    ),
    html("p", { class: "node-content", dir: "auto" }, node.content),
    html("dl", null, labels.map(([name, text]) => [html("dt", null, name), html("dd", null, text)])),
    html("h3", null, edges.length ? "Links" : "No links"),
    edges.length > 0 && html("ul", { "aria-label": "Links" }, edges),
    around.truncated && html("p", { class: "muted" }, "It has more links than are listed."),
    html(
      "div",
      { class: "actions" },
      !node.superseded && button("Correct", () => correct(node)),
      button("Forget", () => forget(node)),
      button("Erase", () => erase(node)),
    ),
  ];
}

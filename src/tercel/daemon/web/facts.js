// The dialogs that change the memory. Each resolves to what it made or did, unless it is cancelled.

import { get, post, remove } from "./api.js";
import { confirmed, edited } from "./dialog.js";
import { html } from "./dom.js";
import { count, shorten } from "./format.js";
import { nameOf } from "./graph.js";

const MAX_PROMPT_CHARACTERS = 80;

/** With a null `scope`, the fact goes to the daemon's own. */
export function addFact(scope) {
  return remember({ title: "Add a fact" }, { scope, type: "fact" });
}

/** The summary is not carried over: it sums up what was wrong. */
export function correctFact({ id, content, scope, type, tags, project }) {
  const text = "The old wording is kept as superseded, and is no longer recalled.";
  const words = { title: "Correct this node", text, value: content };
  return remember(words, { scope, type, tags, project, supersedes: id });
}

export function forgetFact(node) {
  return confirmed({
    title: "Forget this node?",
    text: `“${nameOf(node)}” will never be recalled again. Its text stays in the database.`,
    verb: "Forget",
    act: () => forget(node, {}),
  });
}

export async function eraseFact(node) {
  const { versions, turns } = await get(`memory/traces/${node.id}`, { scope: node.scope });
  const earlier = versions.filter(({ id }) => id !== node.id).length;
  const what = `“${nameOf(node)}”${earlier ? ` and ${count(earlier, "earlier version")}` : ""}`;
  const box = html("input", { type: "checkbox" });
  const offer = `Also delete the ${count(turns.length, "turn")} that told it, and the marks of those chats`;
  const told = turns.map(({ name, prompt }) => {
    const said = html("bdi", null, shorten(prompt, MAX_PROMPT_CHARACTERS));
    const isTitle = prompt.startsWith(name.replace(/…$/, ""));
    return html("li", null, "“", said, "”", !isTitle && [", in “", html("bdi", null, name), "”"]);
  });
  return confirmed({
    title: "Erase this node?",
    text: `${what} will be removed from the memory for good. A chat that mentions it keeps its own copy.`,
    fields: turns.length > 0 && [html("label", { class: "choice" }, box, offer), html("ul", null, told)],
    verb: "Erase",
    act: () => forget(node, { erase: true, turns: box.checked }),
  });
}

async function remember(words, labels) {
  let node = null;
  const save = async (content) => {
    if (content !== words.value) node = await post("memory/remember", { ...labels, content });
  };
  await edited({ ...words, label: "Fact", lines: 4, save });
  return node;
}

function forget({ id, scope }, options) {
  return remove(`memory/forget/${id}?${new URLSearchParams({ scope, ...options })}`);
}

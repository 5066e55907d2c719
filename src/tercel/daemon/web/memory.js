// The memory view: a slice of one scope's graph, its search, and the node that is selected.

import { announce } from "./announce.js";
import { get, post } from "./api.js";
import { button, byId, fill, html } from "./dom.js";
import { addFact, correctFact, eraseFact, forgetFact } from "./facts.js";
import { count, number, sentence } from "./format.js";
import { Graph } from "./graph.js";
import { nodeDetails } from "./node.js";
import { empty, explain, inWords, notice } from "./notice.js";

const PAGE = 60;
const MATCHES = 20;
// The bars by which the agent itself takes a node for a hit.
const MIN_SCORE = 0.25;
const MIN_SHARE_OF_BEST = 0.6;
const MAX_NEIGHBOURS = 200;

export class Memory {
  #graph = new Graph(byId("graph"), (id) => this.#select(id));
  #scope = null;
  /** What is drawn: `{offset}` for the latest nodes, `{query}`, or `{around}` with a node's id. */
  #slice = { offset: 0 };
  #selected = null;
  #latest = null;
  #onRemoved;

  /** `onRemoved` is called when a node has gone, perhaps with turns of some sessions. */
  constructor(onRemoved) {
    this.#onRemoved = onRemoved;
    const query = byId("query");
    byId("search").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#go(query.value.trim() ? { query: query.value.trim() } : { offset: 0 });
    });
    query.addEventListener("input", () => {
      if (!query.value && this.#slice.query) this.#go({ offset: 0 });
    });
    byId("scope").addEventListener("change", () => {
      this.#scope = byId("scope").value;
      this.#go(this.#slice.query ? this.#slice : { offset: 0 });
    });
    byId("add-fact").addEventListener("click", () => this.#write(addFact(this.#scope)));
    document.addEventListener("keydown", (event) => {
      const isReading = this.#selected && !byId("memory").hidden && !byId("dialog").open;
      if (event.key === "Escape" && isReading) this.#close();
    });
  }

  show() {
    document.title = "Memory · tercel";
    this.refresh();
  }

  focus() {
    byId("memory-title").focus();
  }

  async refresh() {
    const asked = (this.#latest = this.#read(this.#slice));
    const [graph, error] = await asked.then((graph) => [graph], (error) => [null, error]);
    if (asked !== this.#latest) return;
    const isSpent = this.#slice.offset > 0 && graph?.nodes.length === 0;
    if (isSpent || error?.code === "E_NOT_FOUND") return this.#go({ offset: 0 });
    this.#graph.show(graph ?? { nodes: [], edges: [] });
    if (!this.#graph.has(this.#selected)) this.#deselect();
    if (graph) this.#describe(graph);
    else {
      byId("memory-caption").textContent = "";
      this.#failed(error, () => this.refresh());
    }
  }

  #go(slice) {
    this.#slice = slice;
    this.#deselect();
    byId("memory-body").scrollTop = 0;
    if (!slice.query) byId("query").value = "";
    byId("memory-caption").textContent = slice.query ? "Searching…" : "Loading…";
    return this.refresh();
  }

  async #read({ offset, query, around }) {
    const scope = await this.#chooseScope();
    if (scope === null) return { nodes: [], edges: [] };
    if (query) {
      // With no edges to pull them about, the hits are drawn in their order.
      const found = await post("memory/recall", { scope, query, limit: MATCHES, depth: 0 });
      return { ...found, nodes: hitsAmong(found.nodes, query), edges: [] };
    }
    if (around) return get(`memory/subgraph/${around}`, { scope, limit: PAGE });
    return get("memory/graph", { scope, offset, limit: PAGE });
  }

  /** At first the daemon's own scope, which only its nodes name, or else any that has nodes. */
  async #chooseScope() {
    const sizes = new Map(Object.entries(await get("memory/scopes")));
    if (this.#scope === null && sizes.size) {
      const { nodes } = await get("memory/graph", { limit: 1 });
      this.#scope ??= nodes[0]?.scope ?? [...sizes.keys()][0];
    }
    if (this.#scope !== null && !sizes.has(this.#scope)) sizes.set(this.#scope, 0);
    const options = [...sizes].map(([value, size]) => {
      const selected = value === this.#scope;
      return html("option", { value, selected }, `${value} (${number(size)})`);
    });
    fill(byId("scope"), options).hidden = sizes.size < 2;
    return this.#scope;
  }

  #describe({ nodes, truncated, warning }) {
    const { offset, query, around } = this.#slice;
    const size = count(nodes.length, "node");
    const captions = [
      query && `${size} for “${query}”${nodes.length > 1 ? ", the best first" : ""}`,
      around && `${size} around one`,
      (offset || truncated) && `Nodes ${number(offset + 1)}–${number(offset + nodes.length)}`,
      nodes.length > 0 && size,
    ];
    byId("memory-caption").textContent = captions.find(Boolean) ?? "";

    const step = (label, to) => {
      const go = () => {
        byId("memory-body").focus(); // This button is about to go.
        this.#go({ offset: to });
      };
      return button(label, go, "link");
    };
    fill(
      byId("memory-steps"),
      offset === undefined && step("Show the latest", 0),
      offset > 0 && step("Newer", offset - PAGE),
      offset >= 0 && Boolean(truncated) && step("Older", offset + PAGE),
    );

    const caveat = warning && { title: "Searched by words", text: sentence(warning), tone: "warn" };
    const command = html("code", null, "tercel serve --memory");
    const nothing = query
      ? empty("Nothing found", "Try other words. A superseded node is found as its successor.")
      : empty("Nothing is remembered yet", "With ", command, " the agent keeps facts here.");
    fill(byId("memory-note"), caveat ? notice(caveat) : null, !nodes.length && nothing);
  }

  async #select(id) {
    this.#selected = id;
    const query = { scope: this.#scope, depth: 1, limit: MAX_NEIGHBOURS };
    const around = await get(`memory/subgraph/${id}`, query).catch((error) => error);
    if (id !== this.#selected) return;
    if (around instanceof Error) {
      this.#deselect();
      if (around.code === "E_NOT_FOUND") await this.refresh();
      return this.#failed(around);
    }
    const actions = {
      select: (other) => this.#select(other),
      correct: (node) => this.#write(correctFact(node)),
      forget: (node) => this.#remove(forgetFact(node), "forgotten"),
      erase: (node) => this.#remove(eraseFact(node), "erased"),
      close: () => this.#close(),
    };
    fill(byId("details"), nodeDetails(id, around, actions)).hidden = false;
    byId("node-title").focus();
    this.#graph.select(id);
    if (this.#graph.has(id)) return;
    this.#slice = { around: id };
    await this.refresh();
  }

  #deselect() {
    this.#selected = null;
    this.#graph.select(null);
    fill(byId("details")).hidden = true;
  }

  #close() {
    this.#graph.focus(this.#selected);
    this.#deselect();
  }

  async #write(asking) {
    const node = await asking;
    if (!node) return;
    this.#scope = node.scope;
    announce("It is remembered.");
    await this.#go({ offset: 0 });
    await this.#select(node.id);
  }

  async #remove(asking, outcome) {
    if (!(await asking.catch((error) => this.#failed(error)))) return;
    byId("memory-body").focus();
    announce(`The node is ${outcome}.`);
    this.#onRemoved();
    await this.#go(this.#slice.around ? { offset: 0 } : this.#slice);
  }

  #failed(error, retry) {
    fill(byId("memory-note"), notice(explain(error), retry)).scrollIntoView({ block: "nearest" });
    announce(inWords(error));
  }
}

/** A recall gives the nearest nodes, however far those are. */
function hitsAmong(nodes, query) {
  const bar = Math.max(MIN_SCORE, MIN_SHARE_OF_BEST * (nodes[0]?.score ?? 0));
  const words = query.toLowerCase().split(/\s+/);
  return nodes.filter(({ score, content, summary, tags }) => {
    const text = [content, summary, ...tags].join(" ").toLowerCase();
    return score >= bar || words.every((word) => text.includes(word));
  });
}

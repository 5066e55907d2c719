// Drawing the memory's graph. It is one stop for Tab, and the arrow keys move among its nodes.

import { fill, svg } from "./dom.js";
import { shorten } from "./format.js";
import { layOut } from "./layout.js";

const [LINES, LINE_HEIGHT, PADDING] = [3, 15, 8];
const LABEL_FONT = "12px system-ui, sans-serif";
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = LABEL_FONT;

export const nameOf = (node) => shorten((node.summary || node.content).replace(/\s+/g, " "), 120);

export class Graph {
  #box;
  #onSelect;
  #graph = { nodes: [], edges: [] };
  #selected = null;
  #width = 0;
  #nodes = new Map();
  #edges = [];

  constructor(box, onSelect) {
    this.#box = box;
    this.#onSelect = onSelect;
    const redraw = () => box.clientWidth !== this.#width && this.#draw();
    // Not at once, since drawing changes the size that is observed.
    new ResizeObserver(() => requestAnimationFrame(redraw)).observe(box);
  }

  has(id) {
    return this.#graph.nodes.some((node) => node.id === id);
  }

  show(graph) {
    this.#graph = graph;
    this.#draw();
  }

  /** Mark a node and its edges, or with null none. */
  select(id) {
    this.#selected = id;
    for (const [one, { element }] of this.#nodes) element.setAttribute("aria-pressed", one === id);
    for (const { edge, element } of this.#edges) {
      element.classList.toggle("near", edge.from_id === id || edge.to_id === id);
    }
    this.#nodes.get(id)?.element.scrollIntoView({ block: "nearest" });
  }

  focus(id) {
    this.#nodes.get(id)?.element.focus();
  }

  #draw() {
    const focused = [...this.#nodes].find(([, { element }]) => element.matches(":focus"))?.[0];
    this.#width = this.#box.clientWidth;
    this.#nodes.clear();
    this.#edges = [];
    if (!this.#width || !this.#graph.nodes.length) return void fill(this.#box);
    const { places, curves, card, height } = layOut(this.#graph, this.#width);
    for (const node of this.#graph.nodes) {
      const place = places.get(node.id);
      this.#nodes.set(node.id, { ...place, element: this.#node(node, place, card) });
    }
    this.#edges = this.#graph.edges.map((edge, at) => ({ edge, element: arrow(edge, curves[at]) }));
    const elements = (items) => [...items].map(({ element }) => element);
    const arrows = svg("g", { "aria-hidden": "true" }, elements(this.#edges));
    const drawing = [arrows, elements(this.#nodes.values())];
    const label = "Graph. The arrow keys move among its nodes.";
    fill(this.#box, svg("svg", { height, role: "toolbar", "aria-label": label }, drawing));
    this.#makeTabStop(this.has(this.#selected) ? this.#selected : this.#graph.nodes[0].id);
    this.select(this.#selected);
    this.focus(focused);
  }

  #node(node, { x, y }, { width, height }) {
    const name = nameOf(node);
    const attributes = {
      class: `node ${node.superseded ? "superseded" : ""}`,
      transform: `translate(${x} ${y})`,
      role: "button",
      "aria-label": `${name} (${node.superseded ? "superseded " : ""}${node.type})`,
      onclick: () => this.#onSelect(node.id),
      onfocus: () => this.#makeTabStop(node.id),
      onkeydown: (event) => this.#pressed(event, node.id),
    };
    const lines = wrap(name, width - 2 * PADDING);
    const baseline = (index) => (index - (lines.length - 1) / 2) * LINE_HEIGHT + 4;
    return svg(
      "g",
      attributes,
      svg("title", null, name),
      svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 10 }),
      lines.map((line, index) => svg("text", { y: baseline(index) }, line)),
    );
  }

  #makeTabStop(id) {
    for (const [one, { element }] of this.#nodes) element.tabIndex = one === id ? 0 : -1;
  }

  /** Left and right go in reading order, so that every node can be reached. */
  #pressed(event, id) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter" || event.key === " ") this.#onSelect(id);
    else if (Object.hasOwn(ARROWS, event.key)) {
      const [[across, down], here] = [ARROWS[event.key], this.#nodes.get(id)];
      const all = [...this.#nodes.values()].sort((a, b) => a.y - b.y || a.x - b.x);
      const distance = (one) => Math.hypot(one.x - here.x, one.y - here.y);
      const beyond = all.filter((one) => (one.y - here.y) * down > 0);
      const [nearest] = beyond.sort((a, b) => distance(a) - distance(b));
      (across ? all[all.indexOf(here) + across] : nearest)?.element.focus();
    } else return;
    event.preventDefault();
  }
}

function arrow({ type }, { from, via, to }) {
  const degrees = (Math.atan2(to.y - via.y, to.x - via.x) * 180) / Math.PI;
  const tip = `translate(${to.x} ${to.y}) rotate(${degrees})`;
  return svg(
    "g",
    { class: "edge" },
    svg("title", null, type.replaceAll("_", " ")),
    svg("path", { d: `M${from.x} ${from.y}Q${via.x} ${via.y} ${to.x} ${to.y}` }),
    svg("polygon", { points: "0,0 -8,-4 -8,4", transform: tip }),
  );
}

/** SVG does not break lines by itself. */
function wrap(text, width) {
  const lines = [];
  let rest = Array.from(text.trim());
  while (rest.length && lines.length < LINES) {
    const isLast = lines.length === LINES - 1;
    const mark = (end) => (isLast && end < rest.length ? "…" : "");
    const fits = (end) => ruler.measureText(rest.slice(0, end).join("") + mark(end)).width <= width;
    let end = 1;
    while (end < rest.length && fits(end + 1)) end += 1;
    const space = rest.lastIndexOf(" ", end);
    if (end < rest.length && !isLast && space > 0) end = space;
    lines.push(rest.slice(0, end).join("").trim() + mark(end));
    rest = rest.slice(rest[end] === " " ? end + 1 : end);
  }
  return lines;
}

// Where a graph's nodes and edges go. Each node is a card in a cell of a honeycomb, so no two ever
// overlap, and the same graph always looks the same.

const MIN_CELL_WIDTH = 150;
const CELL_HEIGHT = 100;
const GAP = 24;
const CARD_HEIGHT = 58;
const BOWS = [0, 50, -50, 100, -100, 170, -170];
const SAMPLES = 64;

/**
 * `places` has each node's centre by id; earlier nodes come nearer the top. `curves` has one
 * `{from, via, to}` for each edge: a quadratic curve that ends at the border of its target.
 */
export function layOut({ nodes, edges }, width) {
  // Every other row is shifted by half a cell.
  const columns = Math.max(Math.floor((width + GAP) / MIN_CELL_WIDTH - 0.5), 2);
  const cellWidth = (width + GAP) / (columns + 0.5);
  const card = { width: cellWidth - GAP, height: CARD_HEIGHT };
  const cells = Array.from({ length: columns * (nodes.length + 1) }, (_, index) => {
    const row = Math.floor(index / columns);
    const left = ((index % columns) + (row % 2) / 2) * cellWidth;
    return { x: left + card.width / 2, y: row * CELL_HEIGHT + card.height / 2 };
  });
  const places = place(nodes, edges, cells);
  const height = Math.max(...[...places.values()].map(({ y }) => y)) + CELL_HEIGHT / 2;
  const room = { width, height, card, centres: [...places.values()] };
  const curves = edges.map((edge) => route(places.get(edge.from_id), places.get(edge.to_id), room));
  return { places, curves, card, height };
}

/** Each node takes the free cell nearest to those of its neighbours that have one. */
function place(nodes, edges, free) {
  const neighbours = new Map(nodes.map((node) => [node.id, new Set()]));
  for (const edge of edges) {
    neighbours.get(edge.from_id).add(edge.to_id);
    neighbours.get(edge.to_id).add(edge.from_id);
  }
  const places = new Map();
  for (const { id: first } of nodes) {
    if (places.has(first)) continue;
    const component = new Set([first]); // It grows while it is read.
    for (const id of component) {
      const anchors = [...neighbours.get(id)].map((other) => places.get(other)).filter(Boolean);
      const cell = least(free, (one) => anchors.reduce((sum, to) => sum + distance(one, to), 0));
      places.set(id, ...free.splice(free.indexOf(cell), 1));
      for (const other of neighbours.get(id)) component.add(other);
    }
  }
  return places;
}

/** The curve that hides least behind other cards, where it would seem to join them. */
function route(from, to, { width, height, card, centres }) {
  const isOn = ({ x, y }, centre, margin) =>
    Math.abs(x - centre.x) < card.width / 2 + margin &&
    Math.abs(y - centre.y) < card.height / 2 + margin;
  const others = centres.filter((centre) => centre !== from && centre !== to);
  const isOutside = ({ x, y }) => x < 0 || x > width || y < 0 || y > height;
  const cost = (point) => (isOutside(point) ? SAMPLES : others.some((one) => isOn(point, one, 4)));

  const length = distance(from, to) || 1;
  const normal = { x: (from.y - to.y) / length, y: (to.x - from.x) / length };
  const middle = between(from, to, 0.5);
  const vias = BOWS.map((bow) => ({ x: middle.x + normal.x * bow, y: middle.y + normal.y * bow }));
  const at = (via, share) => between(between(from, via, share), between(via, to, share), share);
  const shares = Array.from({ length: SAMPLES }, (_, index) => (index + 1) / SAMPLES);
  const via = least(vias, (one) => shares.reduce((sum, share) => sum + cost(at(one, share)), 0));

  let end = 1;
  while (end > 0 && isOn(at(via, end), to, 1)) end -= 1 / length;
  return { from, via: between(from, via, end), to: at(via, end) };
}

const between = (a, b, share) => ({ x: a.x + (b.x - a.x) * share, y: a.y + (b.y - a.y) * share });

/** Rounded, so that among cells that are as near, the first wins. */
const distance = (a, b) => Math.round(Math.hypot(a.x - b.x, a.y - b.y));

function least(items, costOf) {
  const costs = items.map(costOf);
  return items[costs.indexOf(Math.min(...costs))];
}

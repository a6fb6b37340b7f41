// Draws the rule machine.
import { h } from "./ui.js";

const [CHAR, LINE, PAD, GAP_X, GAP_Y, MOST_CHARS] = [7.4, 17, 12, 36, 62, 38];

const shortened = (text) => (text.length > MOST_CHARS ? `${text.slice(0, MOST_CHARS - 1)}…` : text);

// Each node goes one row below the lowest that leads to it. An edge that closes a loop does not count.
function rowsOf({ nodes, edges }) {
  const [order, visited] = [[], new Set()];
  const visit = (id) => {
    if (visited.has(id)) return;
    visited.add(id);
    edges.filter(({ source }) => source === id).forEach(({ target }) => visit(target));
    order.unshift(id);
  };
  nodes.toSorted((a, b) => (b.shape === "start") - (a.shape === "start")).forEach(({ id }) => visit(id));
  const depth = new Map();
  for (const id of order) {
    const above = edges.filter(({ source, target }) => target === id && depth.has(source));
    depth.set(id, Math.max(-1, ...above.map(({ source }) => depth.get(source))) + 1);
  }
  return [...Map.groupBy(nodes, ({ id }) => depth.get(id))].sort(([a], [b]) => a - b).map(([, row]) => row);
}

function placed(graph) {
  const boxes = new Map();
  let y = PAD;
  for (const [rank, row] of rowsOf(graph).entries()) {
    const widths = row.map(({ lines }) => Math.max(...lines.map((line) => shortened(line).length)) * CHAR + 2 * PAD);
    const height = Math.max(...row.map(({ lines }) => lines.length)) * LINE + PAD * 1.4;
    let x = -(widths.reduce((sum, width) => sum + width + GAP_X, 0) - GAP_X) / 2;
    row.forEach((node, index) => {
      boxes.set(node.id, { ...node, x, y, width: widths[index], height, rank });
      x += widths[index] + GAP_X;
    });
    y += height + GAP_Y;
  }
  return boxes;
}

function drawEdge(edge, from, to, side) {
  let [path, labelAt] = [];
  if (to.rank === from.rank + 1) {
    const [x1, y1, x2, y2] = [from.x + from.width / 2, from.y + from.height, to.x + to.width / 2, to.y - 3];
    path = `M${x1},${y1} C${x1},${y1 + 34} ${x2},${y2 - 34} ${x2},${y2}`;
    labelAt = [x1 * 0.35 + x2 * 0.65, (y1 + y2) / 2 + 8];
  } else {
    const [x1, y1, x2, y2] = [from.x + from.width, from.y + from.height / 2 + 6, to.x + to.width + 3, to.y + to.height / 2 - 6];
    path = `M${x1},${y1} C${side},${y1 + 14} ${side},${y2 - 14} ${x2},${y2}`;
    labelAt = [(x1 + x2) / 8 + side * 0.75, (y1 + y2) / 2 + 4];
  }
  const line = h("path", { d: path, class: `edge ${edge.style}`, "marker-end": "url(#arrow)" });
  return [line, h("text", { x: labelAt[0], y: labelAt[1], class: "label" }, edge.label)];
}

function drawNode({ x, y, width, height, lines, shape, current }) {
  const top = y + (height - lines.length * LINE) / 2 + 12.5;
  const texts = lines.map((line, index) => h("text", { x: x + width / 2, y: top + index * LINE, class: index ? "note" : "name" }, shortened(line)));
  const box = h("rect", { x, y, width, height, rx: shape === "box" ? 8 : height / 2 });
  return h("g", { class: `node ${current ? "current" : ""}` }, h("title", {}, lines.join("\n")), box, texts);
}

export function drawing(graph) {
  const boxes = placed(graph);
  const right = Math.max(...[...boxes.values()].map(({ x, width }) => x + width));
  const bottom = Math.max(...[...boxes.values()].map(({ y, height }) => y + height)) + PAD;
  let side = right;
  const legend = []; // Labels would overprint each other on the edges, so those get numbers.
  const edges = [...Map.groupBy(graph.edges, ({ source, target }) => `${source} ${target}`).values()].map((alike) => {
    const [from, to] = [boxes.get(alike[0].source), boxes.get(alike[0].target)];
    const label = alike.map((edge) => edge.label).filter(Boolean).join(", ");
    const mark = label && `${legend.push(`${from.lines[0]} → ${to.lines[0]}: ${label}`)}`;
    return drawEdge({ ...alike[0], label: mark }, from, to, to.rank === from.rank + 1 ? 0 : (side += 56));
  });
  const width = right + side + 2 * GAP_X + (side > right ? 40 : 0);
  const arrow = h("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 6, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, h("path", { d: "M0,0 L8,4 L0,8z" }));
  const frame = { viewBox: `${-right - GAP_X} 0 ${width} ${bottom}`, width, role: "img", "aria-label": "The rule machine" };
  const picture = h("svg", frame, arrow, edges.map(([line]) => line), [...boxes.values()].map(drawNode), edges.map(([, label]) => label));
  return [picture, legend.length > 0 && h("ol.legend", {}, legend.map((line) => h("li", {}, line)))];
}

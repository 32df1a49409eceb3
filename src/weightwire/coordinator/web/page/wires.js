// The wires of a graph, drawn once its cards have their places. They keep to the gaps between cards:
// out of a source's right side, along the gap above the reader's row, and into the reader's left.
// Those of the card under the pointer or the focus stand out.

import { h, render } from "./dom.js";

const TRACKS = [0, -4, 4];
const ACROSS = 9; // From a card to the wire that runs down beside it.
const ABOVE = 10;
const CORNER = 6;
const HEAD = 6;

export function drawWires(section, edges) {
  // All are measured before any is drawn, so that the browser lays the page out once.
  const graphs = [...section.querySelectorAll(".swarm")].map((swarm) => {
    const svg = swarm.querySelector(".wires");
    const lit = Number(swarm.querySelector(".card:is(:hover, :focus-visible)")?.dataset.card);
    return { svg, lit, boxes: boxesIn(swarm, svg), edges: edges.get(swarm.dataset.version) };
  });
  for (const { svg, lit, boxes, edges } of graphs) {
    const drawn = edges.filter((edge) => boxes.has(edge.from) && boxes.has(edge.to));
    drawn.sort((a, b) => !!a.isChosen - !!b.isChosen);
    render(svg, drawn.map((edge) =>
      wire(edge, boxes.get(edge.from), boxes.get(edge.to), [edge.from, edge.to].includes(lit))));
  }
}

function boxesIn(swarm, svg) {
  const origin = svg.getBoundingClientRect();
  return new Map([...swarm.querySelectorAll("[data-card]")].map((card) => {
    const box = card.getBoundingClientRect();
    const [left, top] = [Math.round(box.left - origin.left), Math.round(box.top - origin.top)];
    const [right, middle] = [left + Math.round(box.width), top + Math.round(box.height / 2)];
    return [Number(card.dataset.card), { left, top, right, middle }];
  }));
}

function wire({ from, to, share, isChosen, isStalled }, source, reader, isLit) {
  const [start, end] = [[source.right, source.middle], [reader.left - HEAD, reader.middle]];
  const isBeside = source.top === reader.top && Math.abs(reader.left - source.right - 30) < 30;
  const track = TRACKS[from % TRACKS.length];
  const [out, over] = [source.right + ACROSS + track / 2, reader.top - ABOVE + track];
  const back = reader.left - ACROSS - HEAD;
  const turns = [[out, source.middle], [out, over], [back, over], [back, reader.middle]];
  const state = isChosen ? "chosen" : isStalled ? "stalled" : "flowing";
  const common = {
    "data-state": state, "data-from": from, "data-to": to, "data-lit": isLit ? "" : null,
    share: share.toFixed(2),
  };
  return [
    h("path.wire", { ...common, d: rounded([start, ...(isBeside ? [] : turns), end]) }),
    h("path.head", { ...common, d: `M${end}m0 -4l${HEAD} 4l${-HEAD} 4z` }),
  ];
}

function rounded(points) {
  const towards = ([x, y], [toX, toY]) => {
    const part = Math.min(CORNER / Math.hypot(toX - x, toY - y), 0.5);
    return [x + (toX - x) * part, y + (toY - y) * part];
  };
  const corners = points.slice(1, -1).map((point, at) =>
    `L${towards(point, points[at])}Q${point} ${towards(point, points[at + 2])}`);
  return `M${points[0]}${corners.join("")}L${points.at(-1)}`;
}

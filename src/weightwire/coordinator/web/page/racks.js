// Holders by rack. In a large fleet a rack is one small chart until it is opened.

import { h } from "./dom.js";
import { processesOf } from "./fleet.js";
import {
  NO_RACK, bar, byText, code, count, empty, groupBy, heading, isBusy, name, paged, percent,
  podName, sum,
} from "./parts.js";
import { toggle, view } from "./view.js";

const MAX_LISTED = 32;
const MAX_COLUMNS = 48;

export function rackList(shown, scope) {
  const holders = processesOf(shown.flatMap((each) => each.holders));
  const racks = [...groupBy(holders, (holder) => holder.rack || NO_RACK)];
  racks.sort(([a], [b]) => byText(a, b));
  const draw = ([label, members]) => rack(label, members, holders.length <= MAX_LISTED);
  return [
    heading("Holders by rack", scope),
    holders.length
      ? h("div.racks", null, paged("racks", racks, 48, "rack", draw))
      : empty("No holders", "A process is listed once it has published or pulled a version."),
    racks.length === 1 && !holders[0].rack &&
      h("p.note", null, "Set ", code("WEIGHTWIRE_TOPOLOGY=rack=r1"), " on holders to group them."),
  ];
}

function rack(label, holders, isSmallFleet) {
  holders.sort((a, b) => byText(a.name, b.name));
  const loads = holders.map((holder) => holder.load).filter((load) => load !== null);
  const [busy, isOpen] = [loads.filter(isBusy).length, view.rack === label];
  const load = loads.length ? `mean load ${percent(sum(loads, Number) / loads.length)}` : "load unknown";
  const summary = [
    h("span.line", null, name(label), h("span.note", null, count(holders.length, "holder"))),
    h("span.line.note", null, load, busy > 0 && h("b.busy", null, `▲ ${busy} busy`)),
  ];
  return h("article.rack", { key: label },
    isSmallFleet
      ? h("div.summary", null, summary)
      : h("button.summary", { "aria-expanded": isOpen, onclick: toggle("rack", label) },
          summary, chart(loads, holders.length)),
    (isSmallFleet || isOpen) && paged(`rack ${label}`, holders, MAX_LISTED, "holder", row));
}

// A column for each holder, busiest first. Where there are too many, each is the busiest of a few.
function chart(loads, holders) {
  const step = Math.ceil(holders / MAX_COLUMNS);
  const columns = loads.sort((a, b) => b - a).filter((_, at) => at % step === 0);
  const slots = Math.ceil(holders / step);
  const outline = (heights) => heights.map((y, x) => (y ? `M${x} 1h.8v${-y}h-.8z` : "")).join("");
  const size = { viewBox: `0 0 ${Math.max(slots, 16) - 0.2} 1`, preserveAspectRatio: "none" };
  return h("svg.chart", { ...size, "aria-hidden": true },
    h("path.slots", { d: outline(Array(slots).fill(1)) }),
    h("path.loads", { d: outline(columns.map((load) => (isBusy(load) ? 0 : Math.max(load, 0.04)))) }),
    h("path.high", { d: outline(columns.filter(isBusy)) }));
}

function row({ who, name: text, load }) {
  return h("button.holder", { key: who, "aria-pressed": view.who === who, onclick: toggle("who", who) },
    podName(text),
    bar(load ?? 0, isBusy(load) ? "busy" : "load"),
    h("span.note", { title: load === null ? "Its load is unknown" : "Load" },
      load === null ? "n/a" : percent(load)));
}

// Transfers: for each version, cards in a lane for each rack. wires.js then joins them.
// A swarm too large for that has a card for each group of readers, which opens into its own graph.

import { h } from "./dom.js";
import {
  NO_RACK, badge, bar, bytes, count, dotted, empty, groupBy, heading, name, number, paged, percent,
  podName, progressOf,
} from "./parts.js";
import { choose, toggle, view } from "./view.js";

const MAX_READERS = 48;
const MAX_GROUPS = 60;
const MAX_NAMED = 2;

// Also returns the edges of each version's graph, between the `data-card` of two cards.
export function swarmList(shown, scope) {
  const swarms = shown.filter((each) => each.readers.length);
  const edges = new Map();
  const draw = ({ version, readers }) => {
    const graph = graphOf(version, readers);
    edges.set(version.id, graph.edges);
    return swarm(version, readers, graph);
  };
  const content = swarms.length
    ? paged("swarms", swarms, 4, "version", draw)
    : empty("No transfers in flight", "A pull is drawn here while it runs, with whom it reads from.");
  return { edges, content: [heading("Transfers in flight", scope), content] };
}

function swarm(version, readers, { lanes, caption }) {
  const { share, speed, left } = progressOf(readers);
  return h("article.swarm", { key: version.id, "data-version": version.id },
    h("div.line", null,
      h("h3", null, name(version.model.name), h("span.note", null, name(version.title))),
      h("span.note", null,
        dotted(count(readers.length, "reader"), `${percent(share)} of ${bytes(version.nbytes)}`, speed, left))),
    caption && h("p.caption", null, caption),
    h("div.graph", null,
      lanes.map(([label, cards]) =>
        h("div.lane", { key: label }, h("h4", null, name(label)), h("div.cards", null, cards))),
      h("svg.wires", { "data-drawn-later": "", "aria-hidden": true })));
}

function graphOf(version, readers) {
  if (readers.length <= MAX_READERS) return ofReaders(readers);
  const groups = groupsOf(version, readers);
  const open = groups.find((group) => group.id === view.group);
  if (!open) return ofGroups(version, groups);
  const back = h("button.back", { onclick: () => choose({ group: "" }) }, "← All readers");
  return { ...ofReaders(open.readers), caption: [back, name(open.name), " and its sources"] };
}

function ofReaders(readers) {
  const own = new Set(readers);
  const sources = readers.flatMap((reader) => reader.sources.map((source) => source.member));
  const members = [...new Set(sources.filter((source) => !own.has(source))), ...readers];
  members.sort((a, b) => !!b.kind - !!a.kind);
  const ids = new Map(members.map((member, at) => [member, at]));
  const isChosen = (member) => Boolean(view.who) && member.who === view.who;
  const edges = readers.flatMap((reader) =>
    reader.sources.map(({ member, share }) => ({
      from: ids.get(member),
      to: ids.get(reader),
      share,
      isChosen: isChosen(member) || isChosen(reader),
      isStalled: reader.rate === 0,
    })));
  const lanes = groupBy(members, (member) => (member.kind ? "source" : member.rack || NO_RACK));
  const cards = (lane) => lane.map((member) => memberCard(member, ids.get(member)));
  return { edges, lanes: [...lanes].map(([label, lane]) => [label, cards(lane)]) };
}

function groupsOf(version, readers) {
  return [...groupBy(readers, (reader) => reader.rack || NO_RACK)].flatMap(([rack, all]) =>
    Array.from({ length: Math.ceil(all.length / MAX_READERS) }, (_, at) => {
      const some = all.slice(at * MAX_READERS, (at + 1) * MAX_READERS);
      const part = `${number(at * MAX_READERS + 1)}–${number(at * MAX_READERS + some.length)}`;
      const whole = all[0].rack ? `${rack}, ${part}` : `readers ${part}`;
      const name = all.length > MAX_READERS ? whole : rack;
      return { id: `${version.id} ${at} ${rack}`, name, readers: some };
    }));
}

// All the wires between groups would hide each other, so each has only that of its main source.
function ofGroups(version, groups) {
  const holders = { kind: "holders", name: count(version.holders.length, "holder"), note: "complete" };
  const groupOf = new Map(groups.flatMap((group) => group.readers.map((reader) => [reader, group])));
  for (const group of groups) {
    const supply = new Map();
    for (const { member, share } of group.readers.flatMap((reader) => reader.sources)) {
      const source = member.kind ? member : member.sources ? groupOf.get(member) : holders;
      if (source && source !== group) supply.set(source, (supply.get(source) ?? 0) + share);
    }
    group.sources = [...supply].sort((a, b) => b[1] - a[1]).map(([source]) => source);
  }
  const roots = [...new Set(groups.flatMap((group) => group.sources))].filter((root) => root.kind);
  const ids = new Map([...roots, ...groups].map((each, at) => [each, at]));
  const draw = (group) => groupCard(group, ids.get(group));
  return {
    caption: "Each card is a group of readers, with a wire from its main source. Open one to see them.",
    edges: groups.map((to) => ({ from: ids.get(to.sources[0]), to: ids.get(to), share: 0.5 })),
    lanes: [
      ["source", roots.map((root) => memberCard(root, ids.get(root)))],
      ["readers", paged(`groups ${version.id}`, groups, MAX_GROUPS, "group", draw)],
    ].filter(([, cards]) => cards.length),
  };
}

function memberCard(member, id) {
  if (member.kind) {
    return h("div.card.origin", { key: member.kind, "data-card": id },
      name(member.name), h("span.note", null, name(member.note)));
  }
  const { who, load } = member;
  const props = { key: who, "data-card": id, "aria-pressed": view.who === who, onclick: toggle("who", who) };
  if (!member.sources) {
    return h("button.card.complete", props,
      podName(member.name),
      bar(1, "complete"),
      h("span.line", null, "holder", load !== null && h("span.note", null, `load ${percent(load)}`)),
      h("span.note", null, name(member.transports)));
  }
  const sources = member.sources.map((source) => source.member);
  return h("button.card.reader", props, podName(member.name), progress([member]), from(sources));
}

function groupCard({ id, name: label, readers, sources }, at) {
  return h("button.card.group", { key: id, "data-card": at, onclick: () => choose({ group: id }) },
    h("span.line", null, name(label), h("span.note", null, `×${readers.length}`)),
    progress(readers),
    from(sources));
}

function progress(readers) {
  const { share, speed, stalled } = progressOf(readers);
  const warning = stalled > 0 && badge("warn", readers.length > 1 ? `${stalled} stalled` : "stalled");
  return [bar(share), h("span.line", null, h("b", null, percent(share)), warning || speed)];
}

function from(sources) {
  const names = sources.length > MAX_NAMED
    ? `${sources[0].name} +${sources.length - 1}`
    : sources.map((source) => source.name).join(", ");
  return names && h("span.note.from", null, podName(`from ${names}`));
}

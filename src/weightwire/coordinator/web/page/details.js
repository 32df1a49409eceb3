// All that is known of one process.

import { h } from "./dom.js";
import { bar, bytes, dotted, name, paged, percent, progressOf } from "./parts.js";
import { choose } from "./view.js";

export function details(versions, who) {
  const own = (members) => members.filter((member) => member.who === who);
  const [held, read] = [versions.flatMap((v) => own(v.holders)), versions.flatMap((v) => own(v.readers))];
  const process = held[0] ?? read[0];
  const close = { "aria-label": "Close", onclick: () => choose({ who: "" }) };
  const title = h("div.line", null, h("h2", null, name(process?.name ?? who)), h("button.close", close, "✕"));
  if (!process) return [title, h("p.note", null, "It is no longer listed.")];
  const served = [...held, ...read].flatMap((member) =>
    member.version.readers.filter((reader) => reader.sources.some((s) => s.member === member)));
  const fact = (label, value) => [h("dt", { key: label }, label), h("dd", { key: label }, value)];
  const list = (label, items, noun, draw) =>
    items.length > 0 && fact(label, paged(`${label} ${who}`, items, 6, noun, draw));
  return [
    title,
    h("dl", null,
      fact("Address", process.address || "it serves nobody"),
      process.transports && fact("Transports", process.transports),
      process.place && fact("Place", name(process.place)),
      fact("Load", process.load === null ? "unknown" : percent(process.load)),
      list("Reads", read, "version", reading),
      list("Holds", held, "version", holding),
      list("Serves", served, "reader", (reader) => h("p", null, link(reader)))),
  ];
}

const titleOf = ({ version }) => [name(version.model.name), " ", name(version.title)];

const link = (member) =>
  member.who
    ? h("button.link", { onclick: () => choose({ who: member.who }) }, name(member.name))
    : member.name;

function holding(holder) {
  const rank = holder.rank === null ? "" : `rank ${holder.rank}, `;
  return h("p", null, titleOf(holder), " ", h("span.note", null, rank + bytes(holder.nbytes)));
}

function reading(reader) {
  const { share, speed, left } = progressOf([reader]);
  return h("div", null,
    h("p", null, titleOf(reader)),
    bar(share),
    h("p.note", null, dotted(`${bytes(reader.done)} of ${bytes(reader.nbytes)}`, speed, left)),
    reader.sources.map(({ member, share }) => h("p", null, `${percent(share)} from `, link(member))));
}

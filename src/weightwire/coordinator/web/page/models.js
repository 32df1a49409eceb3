// The totals, and the list of models and versions.

import { h } from "./dom.js";
import { processesOf } from "./fleet.js";
import {
  badge, bytes, code, count, duration, empty, groupBy, heading, name, number, paged, progressOf,
} from "./parts.js";
import { toggle, view } from "./view.js";

export function totals({ models, versions }) {
  const holders = processesOf(versions.flatMap((version) => version.holders));
  const readers = versions.flatMap((version) => version.readers);
  const racks = new Set(holders.map((holder) => holder.rack).filter(Boolean)).size;
  const names = new Set(versions.map((version) => `${version.model.id} ${version.name}`)).size;
  const incomplete = versions.filter((version) => version.missing).length;
  const { speed, stalled } = progressOf(readers);
  const total = (label, value, note) =>
    h("div", { key: label }, h("dt", null, label), h("dd", null, h("b", null, value), note));
  return [
    total("Models", number(models.length)),
    total("Versions", number(names), incomplete > 0 && badge("warn", `${incomplete} incomplete`)),
    total("Holders", number(holders.length), racks > 0 && `in ${count(racks, "rack")}`),
    total("Readers", number(readers.length), stalled > 0 && badge("warn", `${stalled} stalled`)),
    total("Throughput", readers.length ? speed : "idle"),
  ];
}

export function modelList(shown, now) {
  const models = [...groupBy(shown.map((each) => each.version), (version) => version.model)];
  const nothing = view.filter
    ? empty("Nothing matches the filter")
    : empty("No models yet", "Run ", code("weightwire seed ORG/NAME"), " or call ", code("publish"),
        ". You see only the models that your token may read.");
  return [
    heading("Models", "newest version first"),
    models.length ? paged("models", models, 20, "model", (each) => model(...each, now)) : nothing,
  ];
}

const choice = (id) => ({ key: id, "aria-pressed": view.scope === id, onclick: toggle("scope", id) });

function model({ id, name: text }, versions, now) {
  return h("article.model", { key: id },
    h("button.title", choice(id), name(text)),
    paged(id, versions, 4, "version", (each, at) => version(each, versions[at - 1], now)));
}

function version(version, above, now) {
  const { holders, readers, missing, variant } = version;
  const follows = Boolean(variant) && above?.name === version.name;
  const held = missing
    ? `${number(holders.length)} of ${count(version.ranks, "rank")}`
    : `${bytes(version.nbytes)} · ${count(holders.length, "holder")}`;
  return h(follows ? "button.version.variant" : "button.version", choice(version.id),
    h("span.line", null,
      name(follows ? variant : version.title),
      h("span.note", null, `${duration(now - version.since)} ago`)),
    h("span.facts", null,
      h("span.note", null, held),
      readers.length > 0 && badge("active", `${number(readers.length)} reading`),
      missing && badge("warn", `lacks ${missing}`),
      !version.checked && badge("unchecked", "unchecked"),
      version.stored && badge("quiet", "in storage")));
}

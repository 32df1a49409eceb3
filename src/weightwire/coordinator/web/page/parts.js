// Numbers as text, and the small parts that several sections have.

import { h } from "./dom.js";
import { lengthOf, lengthen } from "./view.js";

const BYTES = [["PB", 1e15], ["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];
const SECONDS = [["d", 86400], ["h", 3600], ["min", 60]];
const BUSY = 0.8;
const KEPT_LETTERS = 9;
const grouped = new Intl.NumberFormat("en");

export const NO_RACK = "no rack given";
export const number = (n) => grouped.format(n);
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.floor(share * 100 + 1e-6)}%`;
export const dotted = (...texts) => texts.filter(Boolean).join(" · ");
export const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
export const byText = new Intl.Collator("en", { numeric: true }).compare;
export const isBusy = (load) => load >= BUSY;

export function bytes(n) {
  const [unit, size] = BYTES.find(([, size]) => n >= size) ?? ["B", 1];
  return `${(n / size).toFixed(size > 1 && n < 100 * size ? 1 : 0)} ${unit}`;
}

export function duration(seconds) {
  const [unit, size] = SECONDS.find(([, size]) => seconds >= size) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / size), 0)} ${unit}`;
}

export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Of some readers together.
export function progressOf(readers) {
  const [done, nbytes] = [sum(readers, (r) => r.done), sum(readers, (r) => r.nbytes)];
  const rate = sum(readers, (r) => r.rate ?? 0);
  const stalled = readers.filter((r) => r.rate === 0).length;
  const idle = stalled === readers.length ? "stalled" : "measuring";
  return {
    share: nbytes > 0 ? Math.min(Math.max(done / nbytes, 0), 1) : 0,
    speed: rate ? `${bytes(rate)}/s` : idle,
    left: rate && nbytes > done ? `${duration((nbytes - done) / rate + 1)} left` : "",
    stalled,
  };
}

export const bar = (share, kind = "plain") =>
  h("span.bar", { share: share.toFixed(3), "data-kind": kind, "aria-hidden": true });

export const badge = (kind, text) => h(`span.badge.${kind}`, { key: kind }, text);
export const name = (text) => h("bdi.name", { title: text }, text);
export const empty = (title, ...advice) =>
  h("p.empty", null, h("strong", null, title), h("span", null, advice));
export const code = (text) => h("code", null, text);
export const heading = (title, ...note) =>
  h("div.heading", null, h("h2", null, title), h("span.note", null, note));

// Pods' names differ at the end, so one that does not fit loses its middle.
export function podName(text) {
  const letters = [...text];
  const [start, end] = [letters.slice(0, -KEPT_LETTERS), letters.slice(-KEPT_LETTERS)];
  return h("bdi.name.pod", { title: text },
    h("span", null, start.join("")), h("span", null, end.join("")));
}

// The first few of a list, and a button for more.
export function paged(list, items, least, noun, draw) {
  const length = lengthOf(list, least);
  const left = items.length - length;
  const more = () => lengthen(list, length + Math.max(least, 25));
  return [
    items.slice(0, length).map(draw),
    left > 0 && h("button.more", { onclick: more }, `Show more of ${count(left, `other ${noun}`)}`),
  ];
}

// Asks the coordinator about once a second while the page is visible, and draws the answer.

import { details } from "./details.js";
import { h, render } from "./dom.js";
import { link, narrow } from "./fleet.js";
import { modelList, totals } from "./models.js";
import { duration, name } from "./parts.js";
import { rackList } from "./racks.js";
import { swarmList } from "./swarms.js";
import { choose, view } from "./view.js";
import { drawWires } from "./wires.js";

const POLL_MS = 1000;
const STALE_MS = 4000;
const PATIENCE_MS = 15000;
// Not relative to the whole address, as `fetch` refuses one with a password in it.
const SOURCE = new URL("state.json", location.origin + location.pathname);

const part = (id) => document.getElementById(id);
let fleet = null;
let failure = null;
let heardAt = performance.now();
let isRefused = false;
let edges = new Map();
let opener = null;

function draw() {
  if (part("filter").value !== (view.filter ?? "")) part("filter").value = view.filter ?? "";
  if (!fleet) return;
  const [began, focused] = [performance.now(), document.activeElement];
  const matching = narrow(fleet.versions, view.filter ?? "");
  const shown = matching.filter(({ version }) =>
    [undefined, version.id, version.model.id].includes(view.scope));
  const swarms = swarmList(shown, scopeNote());
  render(part("totals"), totals(fleet));
  render(part("models"), modelList(matching, fleet.now));
  render(part("transfers"), swarms.content);
  render(part("holders"), rackList(shown, scopeNote()));
  part("details").hidden = !view.who;
  render(part("details"), view.who && details(fleet.versions, view.who));
  edges = swarms.edges;
  drawEdges();
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // It was moved.
  performance.clearMeasures("draw");
  performance.measure("draw", { start: began });
}

const drawEdges = () => drawWires(part("transfers"), edges);

// The details are last in the document, so the focus goes there with them, and comes back.
function drawChoice({ detail: changes }) {
  const isInside = part("details").contains(document.activeElement);
  if (changes?.who && !isInside) opener = document.activeElement;
  draw();
  if (changes?.who) part("details").focus();
  else if (isInside && !view.who) opener?.focus();
}

function scopeNote() {
  if (!view.scope) return "";
  const version = fleet.versions.find((each) => [each.id, each.model.id].includes(view.scope));
  const which = version?.id === view.scope ? ` ${version.title}` : "";
  return h("button.scope", { title: "Show all", onclick: () => choose({ scope: "" }) },
    name(version ? version.model.name + which : "no longer listed"), "✕");
}

function drawPulse() {
  const silence = performance.now() - heardAt;
  const isLate = !document.hidden && silence > STALE_MS + 1000 * (fleet?.rest ?? 0);
  const trouble = failure ?? (isLate && { word: "Stale", why: "The coordinator is slow to answer." });
  const age = fleet && ` What you see is ${duration(silence / 1000)} old.`;
  document.body.dataset.state = trouble ? "stale" : fleet ? "live" : "connecting";
  render(part("pulse"), trouble ? trouble.word : fleet ? "Live" : "Connecting");
  part("trouble").hidden = !trouble;
  render(part("trouble"), trouble && [trouble.why, age]);
}

async function ask() {
  let reply, text;
  try {
    reply = await fetch(SOURCE, { signal: AbortSignal.timeout(PATIENCE_MS) });
    text = await reply.text();
  } catch {
    return { word: "Unreachable", why: "The coordinator cannot be reached. Trying again." };
  }
  // Asking again would bring up the browser's prompt every second.
  isRefused = reply.status === 401;
  if (isRefused) return { word: "Signed out", why: "The token was refused. Reload to give another." };
  if (!reply.ok || reply.headers.get("Content-Type") !== "application/json") {
    const isOurs = reply.headers.get("Content-Type")?.startsWith("text/plain");
    return { word: "Stale", why: isOurs ? text.slice(0, 400) : `A proxy answered ${reply.status}.` };
  }
  [fleet, heardAt] = [link(JSON.parse(text)), performance.now()];
  draw();
  return null;
}

async function poll() {
  try {
    if (!document.hidden) failure = await ask();
    drawPulse();
  } finally {
    if (!isRefused) setTimeout(poll, POLL_MS);
  }
}

part("filter").addEventListener("input", (event) => choose({ filter: event.target.value }));
addEventListener("keydown", (event) => event.key === "Escape" && choose({ who: "" }));
addEventListener("choice", drawChoice);
for (const kind of ["pointerover", "pointerleave", "focusin", "focusout"]) {
  part("transfers").addEventListener(kind, () => requestAnimationFrame(drawEdges));
}
addEventListener("resize", draw);
setInterval(drawPulse, POLL_MS);
draw();
poll();

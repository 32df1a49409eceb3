// What the viewer has chosen. It lives in the address, so that a link shows another the same.

const chosen = () => new URLSearchParams(location.hash.slice(1));
const lengths = new Map();

export let view = Object.fromEntries(chosen());

// `scope` is a model's or a version's id, `who` a process, `group` a part of a large swarm, `rack`
// a rack that is open, and `filter` some text.
export function choose(changes) {
  view = Object.fromEntries(Object.entries({ ...view, ...changes }).filter(([, value]) => value));
  history.replaceState(null, "", `#${new URLSearchParams(view)}`);
  dispatchEvent(new CustomEvent("choice", { detail: changes }));
}

export const toggle = (name, value) => () => choose({ [name]: view[name] === value ? "" : value });

export const lengthOf = (list, least) => lengths.get(list) ?? least;

export function lengthen(list, length) {
  lengths.set(list, length);
  dispatchEvent(new Event("choice"));
}

addEventListener("hashchange", () => {
  view = Object.fromEntries(chosen());
  dispatchEvent(new Event("choice"));
});

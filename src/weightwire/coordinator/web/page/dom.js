// Describing elements, and bringing the document up to date with as few changes as will do, which
// is what keeps focus, scroll and selected text. Strings only ever become text or attribute values.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);
const described = new WeakMap();

// `key` says which element is which. `share` sets the CSS variable of that name. `onclick` is a
// function. All else is an attribute. Children that are false, null or "" are left out.
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key = selector, ...rest } = props ?? {};
  if (classes.length) rest.class = classes.join(" ");
  return { tag, key: `${tag} ${key}`, props: rest, children };
}

export function render(parent, ...children) {
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const spare = new Map();
  for (const node of parent.childNodes) {
    const key = described.get(node)?.key;
    if (!spare.has(key)) spare.set(key, []);
    spare.get(key).push(node);
  }
  const nodes = wanted.map((child) => update(spare.get(child.key)?.shift(), child));
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, child) {
  if (!child.tag) {
    node ??= document.createTextNode("");
    if (node.data !== String(child)) node.data = child;
    return node;
  }
  node ??= SVG_TAGS.has(child.tag)
    ? document.createElementNS(SVG, child.tag)
    : document.createElement(child.tag);
  const before = described.get(node)?.props ?? {};
  for (const name of Object.keys({ ...before, ...child.props })) {
    const value = child.props[name];
    if (value === before[name]) continue;
    if (name === "onclick") node.onclick = value;
    else if (name === "share") node.style.setProperty("--share", value);
    else if (value == null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  described.set(node, { key: child.key, props: child.props });
  if (!("data-drawn-later" in child.props)) render(node, child.children);
  return node;
}

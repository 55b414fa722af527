// Small helpers. Strings only ever become text nodes, and the page's policy forbids anything else.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a screen reader does not repeat it and a selection stays. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes a change, and follows it to the end unless the reader has scrolled away from there. */
export function following(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

export const announce = (text) => setText(byId("announcer"), text);

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

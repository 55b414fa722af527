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

/** Applies a change, and scrolls to the end unless the reader has scrolled away from the end. */
export function following(box, change) {
  const wasAtEnd = isAtEnd(box);
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

/** Keeps the box scrolled to its end when it appears or is resized, such as by a notice or a phone's keyboard. */
export function followResizes(box) {
  const size = () => `${box.clientWidth} ${box.clientHeight}`;
  let [wasAtEnd, known] = [true, ""];
  // A resize scrolls too, and that is not the reader's doing.
  box.addEventListener("scroll", () => size() === known && (wasAtEnd = isAtEnd(box)));
  new ResizeObserver(() => {
    known = size();
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
  }).observe(box);
}

const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 8;

export const announce = (text) => setText(byId("announcer"), text);

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

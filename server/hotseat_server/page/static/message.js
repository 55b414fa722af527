// One message of a chat. Of Markdown it knows code and bold. All else, links and HTML too, stays as it was written.

import { announce, element, setText } from "./dom.js";

// A fence that is still open runs to the end.
const FENCE = /^ *```[^`\n]*\n([^]*?)(?:\n *```[ \t]*(?:\n+|$(?![^]))|$(?![^]))/m;
const INLINE = /(`[^`\n]+`|(?<![\w*])\*\*[^\s*][^*\n]*\*\*)/;

export function messageView(message) {
  const text = element("div", { className: "text", dir: "auto" });
  const node = element("li", { className: message.role }, element("span", { className: "unseen" }, speaker(message)));
  if (message.role === "user") {
    text.append(message.content);
    node.append(text);
    return { node, update() {} };
  }
  const [thought, summary] = [element("div", { dir: "auto" }), element("span", { className: "hint" })];
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thought);
  const copy = element("button", { className: "quiet", onclick: () => copyText(message.content, text, copy) }, "Copy");
  node.append(reasoning, text, element("footer", {}, summary, copy));

  function update() {
    reasoning.hidden = !message.thought;
    setText(thought, message.thought ?? "");
    setText(summary, message.summary ?? "");
    // Unchanged nodes are kept, so that a selection or a code block's scroll position survives.
    const nodes = format(message.content);
    const kept = nodes.findIndex((each, at) => !each.isEqualNode(text.childNodes[at]));
    const from = kept < 0 ? nodes.length : kept;
    while (text.childNodes.length > from) text.lastChild.remove();
    text.append(...nodes.slice(from));
  }

  update();
  return { node, update };
}

const speaker = (message) => (message.role === "user" ? "You: " : "Model: ");

/** Splitting by a pattern with one group puts the matches at the odd indices. */
function format(content) {
  const blocks = content.trim().split(FENCE);
  return blocks.flatMap((block, at) => {
    if (at % 2) return element("pre", { dir: "ltr" }, block);
    return block.trimEnd().split(INLINE).map((part, place) => {
      if (place % 2 === 0) return new Text(part);
      return part.startsWith("`") ? element("code", {}, part.slice(1, -1)) : element("strong", {}, part.slice(2, -2));
    });
  });
}

async function copyText(content, shown, button) {
  try {
    await navigator.clipboard.writeText(content);
  } catch {
    // Over plain HTTP, browsers offer the clipboard API only to localhost.
    getSelection().selectAllChildren(shown);
    if (!document.execCommand("copy")) return;
  }
  announce("Copied");
  setText(button, "Copied");
  setTimeout(() => setText(button, "Copy"), 1500);
}

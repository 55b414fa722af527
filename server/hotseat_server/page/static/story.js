// The story mode: one text, which the user and the model both write.

import { announce, byId, followResizes, following, hasKeyboard, setText } from "./dom.js";
import { load, save } from "./store.js";

const USUAL_TOKENS = 200;

/** How much the model writes at a time. The API's own default, 16 tokens, is too little for a story. */
export function storyTokens(model) {
  return Math.min(model?.defaults?.max_tokens ?? USUAL_TOKENS, Math.floor((model?.context ?? Infinity) / 2));
}

export class Story {
  #writer;
  #model;
  #box = byId("story-text");
  /** The texts that Undo goes back to. Typing clears them, since the box has its own undo for that. */
  #earlier = [];
  /** Whether the text is the latest undo entry followed by the model's words. */
  #canRegenerate = false;
  #isWriting = false;
  #hasBegun = false;

  constructor(writer) {
    this.#writer = writer;
    this.#box.value = load("story", "");
    this.#box.oninput = () => {
      [this.#earlier, this.#canRegenerate] = [[], false];
      this.#settle();
    };
    this.#box.onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      if (!this.#isWriting) byId("story").requestSubmit();
    };
    byId("story").onsubmit = (event) => {
      event.preventDefault();
      if (this.#isWriting) writer.stop();
      else this.#write(this.#box.value);
    };
    const on = (id, action) => {
      byId(id).onclick = () => {
        action();
        if (byId(id).disabled && hasKeyboard()) this.#box.focus();
      };
    };
    on("story-again", () => this.#write(this.#earlier.at(-1), { isAgain: true }));
    on("story-undo", () => this.#replace(this.#earlier.pop()));
    on("story-clear", () => {
      this.#earlier.push(this.#box.value);
      this.#replace("");
    });
    addEventListener("pagehide", () => this.#isWriting && save("story", this.#box.value));
    followResizes(this.#box);
    this.#showTools();
  }

  update(model) {
    this.#model = model;
    byId("story-note").hidden = model?.kind !== "text";
    if (this.#isWriting && !this.#hasBegun) setText(byId("story-speed"), this.#writer.waiting());
  }

  /** The text changes only once the model has begun, so a request that fails loses nothing. */
  async #write(prompt, { isAgain = false } = {}) {
    if (this.#writer.isBusy) return;
    [this.#isWriting, this.#hasBegun] = [true, false];
    for (const id of ["story-problem", "story-speed"]) setText(byId(id), "");
    this.#showTools();
    this.#box.scrollTop = this.#box.scrollHeight;
    let written = "";
    const onPiece = ({ text, summary }) => {
      if (!this.#hasBegun && !isAgain) this.#earlier.push(prompt);
      this.#hasBegun = this.#canRegenerate = true;
      written += text;
      following(this.#box, () => (this.#box.value = prompt + written));
      setText(byId("story-speed"), summary);
    };
    try {
      // A story that outgrows the context loses its start, for the model only.
      const fields = { prompt, max_tokens: storyTokens(this.#model), truncate_prompt_tokens: -1 };
      const { reason, summary } = await this.#writer.write("v1/completions", fields, onPiece);
      const hasEnded = reason === "stop" && !written;
      setText(byId("story-speed"), hasEnded ? "The model takes the text as finished. Add a few words." : summary);
      announce(written);
    } catch (error) {
      setText(byId("story-problem"), error.message);
    }
    this.#isWriting = false;
    this.#settle();
  }

  #replace(text) {
    [this.#box.value, this.#canRegenerate] = [text, false];
    for (const id of ["story-problem", "story-speed"]) setText(byId(id), "");
    this.#settle();
  }

  #settle() {
    save("story", this.#box.value);
    this.#showTools();
  }

  #showTools() {
    this.#box.readOnly = this.#isWriting;
    setText(byId("story-go"), this.#isWriting ? "Stop" : "Continue");
    byId("story-again").disabled = this.#isWriting || !this.#canRegenerate;
    byId("story-undo").disabled = this.#isWriting || !this.#earlier.length;
    byId("story-clear").disabled = this.#isWriting || !this.#box.value;
  }
}

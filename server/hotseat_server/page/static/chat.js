// The chat mode.

import { announce, byId, count, followResizes, following, hasKeyboard, setText } from "./dom.js";
import { messageView } from "./message.js";
import { shortName } from "./models.js";
import { load, save } from "./store.js";

export class Chat {
  #writer;
  #settings;
  /** The user's and the model's messages in turn. The last is the user's if it got no answer. */
  #messages = load("chat", []);
  #cleared = [];
  /** The answer that is being written, and its view. */
  #live = null;
  #isEditing = false;
  #draft = byId("draft");

  constructor(writer, settings) {
    this.#writer = writer;
    this.#settings = settings;
    this.#draft.value = load("draft", "");
    this.#draft.oninput = () => this.#setDraft(this.#draft.value);
    this.#draft.onkeydown = (event) => {
      if (event.key === "Escape" && this.#isEditing) this.#edit();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
      event.preventDefault();
      this.#send();
    };
    byId("chat-form").onsubmit = (event) => {
      event.preventDefault();
      if (this.#live) writer.stop();
      else this.#send();
    };
    const on = (id, action) => {
      byId(id).onclick = () => {
        action();
        // The button may be disabled by now, which would drop the focus.
        if (hasKeyboard()) this.#draft.focus();
      };
    };
    on("chat-again", () => this.#answer(this.#messages.slice(0, this.#lastAsked() + 1)));
    on("chat-more", () => this.#answer(this.#messages.slice(0, -1), this.#messages.at(-1)));
    on("chat-edit", () => this.#edit());
    on("chat-new", () => this.#replace([], this.#messages));
    on("chat-restore", () => this.#replace(this.#cleared, []));
    addEventListener("pagehide", () => this.#live?.hasBegun && this.#save());
    followResizes(byId("chat-scroll"));
    // The draft has no size to measure until the view appears.
    new ResizeObserver(() => this.#fitDraft()).observe(byId("chat"));
    this.#render();
  }

  /** Called after each poll of the server's status. */
  update(model) {
    const context = model?.context ? `, with a context of ${count(model.context, "token")}` : "";
    setText(byId("chat-about"), model ? `You are talking to ${shortName(model.name)}${context}.` : "");
    if (this.#live && !this.#live.hasBegun) {
      this.#live.answer.summary = this.#writer.waiting();
      following(byId("chat-scroll"), this.#live.view.update);
    }
  }

  #lastAsked() {
    return this.#messages.findLastIndex((message) => message.role === "user");
  }

  #send() {
    const content = this.#draft.value.trim();
    if (!content || this.#writer.isBusy) return;
    // Many templates refuse two messages of the user in a row, so one that got no answer is joined to the next.
    const isUnanswered = !this.#isEditing && this.#messages.at(-1)?.role === "user";
    const before = this.#isEditing || isUnanswered ? this.#messages.slice(0, this.#lastAsked()) : this.#messages;
    const joined = isUnanswered ? `${this.#messages.at(-1).content}\n\n${content}` : content;
    this.#messages = [...before, { role: "user", content: joined }];
    this.#save();
    this.#setDraft("");
    this.#answer(this.#messages);
  }

  #edit() {
    this.#isEditing = !this.#isEditing;
    const asked = this.#messages[this.#lastAsked()].content;
    // Nothing that has been typed is thrown away.
    if (this.#isEditing) this.#setDraft([asked, this.#draft.value].filter(Boolean).join("\n\n"));
    else if (this.#draft.value === asked) this.#setDraft("");
    this.#showTools();
  }

  /** Answers the last message of `history`, or continues `begun`. If no text comes, the chat is left unchanged. */
  async #answer(history, begun) {
    if (this.#writer.isBusy) return;
    const before = this.#messages;
    const answer = { role: "assistant", content: begun?.content ?? "", thought: begun?.thought ?? "" };
    const live = (this.#live = { answer, hasBegun: false });
    this.#replace([...history, answer], this.#cleared);
    let problem = "";
    try {
      await this.#write(history, begun, live);
    } catch (error) {
      problem = error.message;
      answer.summary = live.hasBegun ? `${answer.summary} · cut off` : "";
    }
    this.#live = null;
    following(byId("chat-scroll"), () => {
      live.view.node.ariaBusy = "false";
      live.view.update();
      if (!live.hasBegun) this.#replace(before, this.#cleared);
      setText(byId("chat-problem"), problem);
      this.#showTools();
    });
    this.#save();
    if (live.hasBegun) announce(answer.content);
  }

  /** Leaves out the oldest exchanges until the rest fit. Cutting tokens instead would lose the system prompt first. */
  async #write(history, begun, live) {
    const { answer } = live;
    const system = this.#settings.system ? [{ role: "system", content: this.#settings.system }] : [];
    const onPiece = ({ text, thought, summary }) => {
      live.hasBegun = true;
      Object.assign(answer, { content: answer.content + text, thought: answer.thought + thought, summary });
      live.frame ??= requestAnimationFrame(() => {
        live.frame = null;
        following(byId("chat-scroll"), live.view.update);
      });
    };
    for (let skipped = 0; ; ) {
      const sent = [...system, ...history.slice(skipped), ...(begun ? [begun] : [])];
      const messages = sent.map(({ role, content }) => ({ role, content }));
      try {
        const fields = { messages, ...(begun && { continue_final_message: true }) };
        const { reason, summary } = await this.#writer.write("v1/chat/completions", fields, onPiece);
        const note = skipped ? ` · the first ${skipped} messages did not fit` : "";
        Object.assign(answer, { summary: summary + note, isWhole: reason === "stop" });
        return;
      } catch (error) {
        const exchanges = (history.length - 1 - skipped) / 2;
        if (error.code !== "context_length_exceeded" || !exchanges) throw error;
        skipped += 2 * Math.ceil(exchanges / 4);
      }
    }
  }

  #replace(messages, cleared) {
    [this.#messages, this.#cleared, this.#isEditing] = [messages, cleared, false];
    setText(byId("chat-problem"), "");
    this.#render();
    if (!this.#live) this.#save();
  }

  #save() {
    save("chat", this.#messages);
  }

  #setDraft(text) {
    if (this.#draft.value !== text) this.#draft.value = text;
    save("draft", text, { forTabOnly: true });
    this.#fitDraft();
  }

  #fitDraft() {
    following(byId("chat-scroll"), () => {
      this.#draft.style.height = "auto";
      this.#draft.style.height = `${this.#draft.scrollHeight}px`;
    });
  }

  #render() {
    const views = this.#messages.map(messageView);
    byId("messages").replaceChildren(...views.map((view) => view.node));
    if (this.#live) {
      this.#live.view = views.at(-1);
      this.#live.view.node.ariaBusy = "true";
    }
    byId("chat-empty").hidden = views.length > 0;
    byId("chat-restore").hidden = !this.#cleared.length;
    this.#showTools();
    byId("chat-scroll").scrollTop = byId("chat-scroll").scrollHeight;
  }

  #showTools() {
    const last = this.#messages.at(-1);
    for (const id of ["chat-again", "chat-edit", "chat-new"]) byId(id).disabled = Boolean(this.#live) || !last;
    byId("chat-more").hidden = Boolean(this.#live) || last?.role !== "assistant" || last.isWhole || !last.content;
    setText(byId("chat-again"), last?.role === "user" ? "Try again" : "Regenerate");
    setText(byId("chat-edit"), this.#isEditing ? "Cancel edit" : "Edit last");
    setText(byId("send"), this.#live ? "Stop" : "Send");
  }
}

// Streams one answer at a time, for the chat or the story, and times it.

import { count } from "./dom.js";
import { shortName, stateOf } from "./models.js";
import { ownDefaults } from "./settings.js";

// What a request brings about, by its model's state.
const WAITS = { Parked: "Waking", Waking: "Waking", Unloaded: "Loading", Loading: "Loading" };

export class Writer {
  #parts;
  #running = null;

  /** `parts` has the api, the watch, the model choice, the settings, and `onChange` for when `isBusy` changes. */
  constructor(parts) {
    this.#parts = parts;
  }

  get isBusy() {
    return this.#running !== null;
  }

  /** Closing the connection is what makes the server stop. */
  stop() {
    this.#running?.abort();
  }

  /**
   * Calls `onPiece` with the new text and reasoning and a line on the speed. Resolves to that line and the reason for
   * the end, which is "abort" after `stop`. `fields` yield to the settings.
   */
  async write(path, fields, onPiece) {
    const { api, watch, choice, settings, onChange } = this.#parts;
    const model = choice.current;
    const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
    const body = { model: model?.name, ...ownDefaults(model), ...fields, ...settings.sampling(), ...streaming };
    const { signal } = (this.#running = new AbortController());
    onChange();
    const speed = new Speed();
    let [author, reason] = ["", "stop"];
    const summary = (...more) => [author, ...speed.figures(), ...more].filter(Boolean).join(" · ");
    try {
      for await (const { choices, usage, ...head } of api.events(path, { body, signal })) {
        const { text, delta, finish_reason } = choices[0] ?? {};
        // A request that a switch held is answered by another model than the one that it named.
        const source = watch.sourceOf(head.system_fingerprint) ?? model?.parent ?? head.model;
        author = shortName(source) + (model?.isAdapter ? ` + ${model.name}` : "");
        reason = finish_reason ?? reason;
        speed.note(usage.completion_tokens);
        onPiece({ text: text ?? delta?.content ?? "", thought: delta?.reasoning_content ?? "", summary: summary() });
      }
    } catch (error) {
      if (!signal.aborted) throw error;
      reason = "abort";
    } finally {
      this.#running.abort();
      this.#running = null;
      onChange();
    }
    return { reason, summary: summary({ abort: "stopped", length: "reached the limit" }[reason]) };
  }

  /** What to show until the first token comes. */
  waiting() {
    const { watch, choice } = this.#parts;
    const [status, own] = [watch.status, choice.current?.status];
    if (own) return WAITS[stateOf(own)] ? `${WAITS[stateOf(own)]} ${shortName(own.name)}` : "";
    return status?.wanted && !status.serving && status.ready ? "Waiting for the switch to finish" : "";
  }
}

/** The rate leaves out the wait for the first token, which is shown separately. */
class Speed {
  #asked = performance.now();
  #first = null;
  #last = null;

  note(tokens) {
    if (tokens > (this.#last?.tokens ?? 0)) this.#last = { tokens, at: performance.now() };
    this.#first ??= this.#last;
  }

  figures() {
    if (!this.#first) return [];
    const seconds = (this.#last.at - this.#first.at) / 1000;
    const rate = (this.#last.tokens - this.#first.tokens) / seconds;
    return [
      count(this.#last.tokens, "token"),
      // Tokens that arrived together give no rate.
      seconds > 0.01 && `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`,
      `first in ${((this.#first.at - this.#asked) / 1000).toFixed(2)} s`,
    ];
  }
}

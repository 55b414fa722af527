// The system prompt and the samplers. A field that is left empty is not sent, so the server's default holds.

import { byId, element } from "./dom.js";
import { load, save } from "./store.js";

// `off` is what the server does with no default. `slider` is min, max and step; a typed number may go beyond it.
const USUAL = [
  { name: "max_tokens", label: "Max tokens", off: "no limit", step: 1 },
  { name: "temperature", label: "Temperature", off: 1, slider: [0, 2, 0.05] },
  { name: "top_p", label: "Top P", off: 1, slider: [0, 1, 0.01] },
  { name: "top_k", label: "Top K", off: 0, slider: [0, 200, 1], step: 1 },
  { name: "min_p", label: "Min P", off: 0, slider: [0, 1, 0.01] },
  { name: "repetition_penalty", label: "Repetition penalty", off: 1, slider: [1, 2, 0.01] },
];
const MORE = [
  { name: "presence_penalty", label: "Presence penalty", off: 0, slider: [-2, 2, 0.05] },
  { name: "frequency_penalty", label: "Frequency penalty", off: 0, slider: [-2, 2, 0.05] },
  { name: "typical_p", label: "Typical P", off: 1, slider: [0, 1, 0.01] },
  { name: "dry_multiplier", label: "DRY multiplier", off: 0, slider: [0, 3, 0.05] },
  { name: "xtc_probability", label: "XTC probability", off: 0, slider: [0, 1, 0.01] },
  { name: "seed", label: "Seed", off: "random", step: 1 },
];

/** Where neither the server nor the model has a temperature, the API's 1 makes a small model ramble. */
export function ownDefaults(model) {
  return model?.defaults && !("temperature" in model.defaults) ? { temperature: 0.7 } : {};
}

export class Settings {
  #rows = [...USUAL, ...MORE].map(makeRow);
  #defaults = {};

  constructor() {
    const nodes = this.#rows.map((row) => row.node);
    byId("samplers").append(...nodes.slice(0, USUAL.length));
    byId("more-samplers").append(...nodes.slice(USUAL.length));

    const samplers = [...this.#rows.map((row) => row.field), byId("stop")];
    const fields = [...samplers, byId("system")];
    const kept = load("settings", {});
    for (const field of fields) field.value = kept[field.id] ?? "";

    const changed = () => {
      save("settings", Object.fromEntries(fields.map((field) => [field.id, field.value])));
      this.showDefaults(this.#defaults);
    };
    byId("generation").oninput = changed;
    byId("reset").onclick = () => {
      for (const field of samplers) field.value = "";
      changed();
    };
    this.showDefaults({});
  }

  get system() {
    return byId("system").value.trim();
  }

  showDefaults(defaults) {
    this.#defaults = defaults;
    for (const { name, off, field, range } of this.#rows) {
      field.placeholder = defaults[name] ?? off;
      if (range) range.value = field.value || field.placeholder;
    }
  }

  /** The fields for a request. Throws if one is not a number, which would otherwise pass for empty. */
  sampling() {
    const bad = this.#rows.find(({ field }) => !field.validity.valid);
    if (bad) throw new Error(`${bad.label}, in the settings, must be a ${bad.step ? "whole " : ""}number.`);
    const given = this.#rows.filter(({ field }) => field.value).map(({ name, field }) => [name, field.valueAsNumber]);
    const stop = byId("stop").value.split("\n").filter(Boolean).map((line) => line.replaceAll("\\n", "\n"));
    return { ...Object.fromEntries(given), ...(stop.length && { stop }) };
  }
}

function makeRow(sampler) {
  const { name, label, slider } = sampler;
  const field = element("input", { id: name, type: "number", step: sampler.step ?? "any" });
  const node = element("div", { className: "sampler" }, element("label", { htmlFor: name }, label), field);
  if (!slider) return { ...sampler, node, field };
  const [min, max, step] = slider;
  // The slider is for the pointer only. The number field serves a keyboard or a screen reader.
  const range = element("input", { type: "range", min, max, step, tabIndex: -1, ariaHidden: "true" });
  range.oninput = () => (field.value = range.value);
  node.append(range);
  return { ...sampler, node, field, range };
}

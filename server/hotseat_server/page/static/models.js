// The choice of a model or an adapter.

import { byId, element, setText } from "./dom.js";
import { load, save } from "./store.js";

const GROUPS = ["Adapters", "Embedding models", "Rerankers"];

/** The end of a hub id or a path, which is the part that tells models apart. */
export const shortName = (source) => source.split("/").findLast(Boolean) ?? source;

/** The state in /status, which has one word for a wake and a load. */
export const stateOf = ({ state, parkedBytes }) => (state === "Loading" && parkedBytes ? "Waking" : state);

export class ModelChoice {
  #select = byId("model");
  #wish = load("model", null);
  #models = [];
  #listed = "[]";
  #options = new Map();

  constructor(onChange) {
    this.#select.onchange = () => {
      this.#wish = this.#select.value;
      save("model", this.#wish);
      onChange();
    };
  }

  /** The model that the user picked, while the server still has it, and otherwise the first. */
  get current() {
    return this.#models.find((model) => model.name === this.#wish) ?? this.#models[0];
  }

  offer(models) {
    this.#models = models;
    const listed = JSON.stringify(models.map((model) => [model.name, groupOf(model)]));
    // Rebuilding the list would close it under someone who is choosing.
    if (listed !== this.#listed) this.#rebuild();
    this.#listed = listed;
    const areDistinct = new Set(models.map(({ name }) => shortName(name))).size === models.length;
    for (const { name, status } of models) {
      const state = status ? ` · ${stateOf(status).toLowerCase()}` : "";
      setText(this.#options.get(name), (areDistinct ? shortName(name) : name) + state);
    }
  }

  #rebuild() {
    const models = this.#models;
    this.#options = new Map(models.map(({ name }) => [name, new Option("", name)]));
    const option = ({ name }) => this.#options.get(name);
    const options = (label) => models.filter((model) => groupOf(model) === label).map(option);
    const groups = GROUPS.map((label) => element("optgroup", { label }, ...options(label)));
    this.#select.replaceChildren(...options(undefined), ...groups.filter((group) => group.firstChild));
    this.#select.disabled = !models.length;
    if (models.length) this.#select.value = this.current.name;
    else this.#select.append(new Option("No model"));
  }
}

/** Models that write text are in no group, and neither is a server's only model. */
function groupOf({ isAdapter, kind, status }) {
  if (isAdapter) return "Adapters";
  return status && { embedding: "Embedding models", reranker: "Rerankers" }[kind];
}

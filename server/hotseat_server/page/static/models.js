// The choice of a model or an adapter.

import { byId, element } from "./dom.js";
import { load, save } from "./store.js";

/** The end of a hub id or a path, which is the part that tells models apart. */
export const shortName = (source) => source.split("/").findLast(Boolean) ?? source;

export class ModelChoice {
  #select = byId("model");
  #wish = load("model", null);
  #models = [];
  #listed = "[]";

  constructor(onChange) {
    this.#select.onchange = () => {
      this.#wish = this.#select.value;
      save("model", this.#wish);
      onChange();
    };
  }

  /** The model that the user picked, while the server still has it, and otherwise the loaded model. */
  get current() {
    return this.#models.find((model) => model.name === this.#wish) ?? this.#models[0];
  }

  offer(models) {
    this.#models = models;
    const listed = JSON.stringify(models.map((model) => [model.name, model.isAdapter]));
    // Rebuilding the list would close it under someone who is choosing.
    if (listed === this.#listed) return;
    this.#listed = listed;
    const areDistinct = new Set(models.map(({ name }) => shortName(name))).size === models.length;
    const option = ({ name }) => new Option(areDistinct ? shortName(name) : name, name);
    const options = (isAdapter) => models.filter((model) => model.isAdapter === isAdapter).map(option);
    const adapters = element("optgroup", { label: "Adapters" }, ...options(true));
    this.#select.replaceChildren(...options(false), ...(adapters.firstChild ? [adapters] : []));
    this.#select.disabled = !models.length;
    if (models.length) this.#select.value = this.current.name;
    else this.#select.append(new Option("No model"));
  }
}

// For an embedding model: ranks texts by their cosine with one.

import { byId, count, element, setText } from "./dom.js";

export class Compare {
  #api;
  #model;
  #round = 0;

  constructor(api) {
    this.#api = api;
    byId("compare").onsubmit = (event) => {
      event.preventDefault();
      this.#rank();
    };
  }

  update(model) {
    this.#model = model;
  }

  async #rank() {
    const round = ++this.#round;
    const others = byId("compare-others").value.split("\n").filter((line) => line.trim());
    const body = { model: this.#model?.name, input: [byId("compare-query").value, ...others] };
    const { data = [], message = "" } = await this.#api.json("v1/embeddings", { body }).catch((error) => error);
    if (round !== this.#round) return;
    const [query, ...vectors] = data.map((each) => each.embedding);
    const ranked = vectors.map((vector, at) => ({ text: others[at], score: cosine(query, vector) }));
    byId("compare-ranking").replaceChildren(...ranked.sort((a, b) => b.score - a.score).map(row));
    setText(byId("compare-about"), query ? `By the cosine of vectors with ${count(query.length, "number")}.` : "");
    setText(byId("compare-problem"), message);
  }
}

const dot = (a, b) => a.reduce((sum, each, at) => sum + each * b[at], 0);

const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b)) || 0;

function row({ text, score }) {
  const bar = element("progress", { value: Math.max(score, 0), ariaHidden: "true" });
  return element("li", {}, element("span", { dir: "auto" }, text), bar, element("b", {}, score.toFixed(2)));
}

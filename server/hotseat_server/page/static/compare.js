// For an embedding model or a reranker: ranks texts by how well they match one.

import { byId, count, element, setText } from "./dom.js";

const EMBEDDER = "This is an embedding model. It writes no text, but tells how close texts are in meaning.";
const RERANKER = "This is a reranker. It writes no text, but tells how well texts answer a query.";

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
    setText(byId("compare-kind"), model?.kind === "reranker" ? RERANKER : EMBEDDER);
  }

  async #rank() {
    const round = ++this.#round;
    const query = byId("compare-query").value;
    const others = byId("compare-others").value.split("\n").filter((line) => line.trim());
    const scoring = this.#model?.kind === "reranker" ? this.#rerank(query, others) : this.#embed(query, others);
    const { scores = [], about = "", message = "" } = await scoring.catch((error) => error);
    if (round !== this.#round) return;
    const ranked = scores.map(({ index, score }) => ({ text: others[index], score }));
    byId("compare-ranking").replaceChildren(...ranked.sort((a, b) => b.score - a.score).map(row));
    setText(byId("compare-about"), about);
    setText(byId("compare-problem"), message);
  }

  async #embed(text, others) {
    const body = { model: this.#model?.name, input: [text, ...others] };
    const [query, ...vectors] = (await this.#api.json("v1/embeddings", { body })).data.map((each) => each.embedding);
    const scores = vectors.map((vector, index) => ({ index, score: cosine(query, vector) }));
    return { scores, about: `By the cosine of vectors with ${count(query.length, "number")}.` };
  }

  async #rerank(query, documents) {
    const { results } = await this.#api.json("v1/rerank", { body: { model: this.#model.name, query, documents } });
    const scores = results.map(({ index, relevance_score }) => ({ index, score: relevance_score }));
    return { scores, about: "By the model's score for each pair of texts." };
  }
}

const dot = (a, b) => a.reduce((sum, each, at) => sum + each * b[at], 0);

const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b)) || 0;

function row({ text, score }) {
  const bar = element("progress", { value: Math.max(score, 0), ariaHidden: "true" });
  return element("li", {}, element("span", { dir: "auto" }, text), bar, element("b", {}, score.toFixed(2)));
}

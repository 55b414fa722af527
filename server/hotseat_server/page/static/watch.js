// Polls the server's status.

const REST_MS = 1000;
const SWITCHING_MS = 250;
const TIMEOUT_MS = 10_000;
const LOCKED = { link: "locked", status: null, models: [] };
const NO_FACTS = { isAdmitted: true, models: [] };
// By capability. The first that a model has is its kind.
const KINDS = { chat: "chat", completions: "text", rerank: "reranker", embeddings: "embedding" };

export class Watch {
  /** connecting, open, locked (it wants a key) or offline. */
  link = "connecting";
  /** The latest answer of /status. */
  status = null;
  /** What can be chosen: the models of /page/facts, each with its `kind` and, among several, its `status`. */
  models = [];

  #api;
  #onChange;
  #timer;
  #round = 0;
  #sources = new Map();
  #facts = [];
  /** The facts of a list's models, by name and revision. Behind a router, each answer is one replica's. */
  #known = new Map();

  constructor(api, onChange) {
    this.#api = api;
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  /** The source of a revision that has been seen. */
  sourceOf(revision) {
    return this.#sources.get(revision);
  }

  async refresh({ hasNewKey = false } = {}) {
    clearTimeout(this.#timer);
    const round = ++this.#round;
    const news = await this.#ask(hasNewKey).catch((error) => (error.status === 401 ? LOCKED : { link: "offline" }));
    if (round !== this.#round) return;
    Object.assign(this, news);
    for (const each of [this.status?.wanted, this.status?.serving]) {
      if (each) this.#sources.set(each.id, each.source);
    }
    const isAtRest = this.link !== "open" || !isChanging(this.status);
    this.#timer = setTimeout(() => document.hidden || this.refresh(), isAtRest ? REST_MS : SWITCHING_MS);
    this.#onChange();
  }

  async #ask(hasNewKey) {
    const get = (path) => this.#api.json(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const isNew = hasNewKey || this.link !== "open";
    // A router that has no replica may have no facts. Its /status is enough to choose by.
    const excuse = (error) => (error.status === 503 ? NO_FACTS : Promise.reject(error));
    const getFacts = () => get("page/facts").catch(excuse);
    if (isNew && !(await getFacts()).isAdmitted) return LOCKED;
    const status = await get("status");
    if (isNew || gist(status) !== gist(this.status)) this.#facts = (await getFacts()).models;
    const models = isList(status) ? this.#entries(status.models) : catalog(this.#facts, status.models ?? []);
    return { link: "open", status, models: models.map((model) => ({ ...model, kind: kindOf(model) })) };
  }

  /** Each entry of spec.models once, without its aliases, and then the adapters. */
  #entries(statuses) {
    const byName = new Map(statuses.map((status) => [status.name, status]));
    const facts = new Map(this.#facts.map((each) => [each.name, each]));
    const bases = statuses.map(({ name }) => facts.get(name) ?? { name, isAdapter: false });
    return [...bases, ...this.#facts.filter(({ parent }) => byName.has(parent))].map((model) => {
      const status = byName.get(model.parent ?? model.name);
      const key = `${status.revision} ${model.name}`;
      const known = this.#known.get(key);
      this.#known.set(key, { ...known, ...model, context: model.context ?? known?.context });
      return { ...this.#known.get(key), status };
    });
  }
}

/** Whether the server has spec.models, which it then wants as a whole. */
export const isList = (status) => status?.wanted?.id === "models";

/** The names of a server with no list. It has several models if requests may choose among them. */
function catalog(facts, statuses) {
  if (statuses.length < 2) return facts;
  const byName = new Map(statuses.flatMap((status) => [status.name, ...status.names].map((name) => [name, status])));
  return facts.map((model) => ({ ...model, status: byName.get(model.name) }));
}

/** Undefined for a model that has never been loaded. */
function kindOf({ capabilities, status }) {
  const offered = capabilities ?? status?.capabilities ?? [];
  return Object.entries(KINDS).find(([capability]) => offered.includes(capability))?.[1];
}

function isChanging({ phase, models = [] }) {
  return !["Serving", "Idle", "Failed"].includes(phase) || models.some(({ state }) => state === "Loading");
}

function gist({ phase, attempt, serving, models = [] }) {
  return JSON.stringify([phase, attempt, serving?.id, models.map((each) => [each.name, each.state, each.revision])]);
}

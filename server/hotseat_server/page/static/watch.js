// Polls the server's status.

import { stateOf } from "./models.js";

const REST_MS = 1000;
const SWITCHING_MS = 250;
const TIMEOUT_MS = 10_000;
const LOCKED = { link: "locked", status: null, models: [] };
// What a server with spec.models wants as a whole.
const LIST_REVISION = "models";
// By capability. The first that a model has is its kind.
const KINDS = { chat: "chat", completions: "text", rerank: "reranker", embeddings: "embedding" };

export class Watch {
  /** connecting, open, locked (it wants a key) or offline. */
  link = "connecting";
  /** The latest answer of /status. */
  status = null;
  /** What can be chosen: the models of /page/facts, each with its `kind` and, among several, its `status`. */
  models = [];
  /** Whether /status tells of each model alone, and says little of them as a whole. */
  isList = false;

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
    if (isNew && !(await get("page/facts")).isAdmitted) return LOCKED;
    const status = await get("status");
    let isList = this.isList;
    if (isNew || gist(status) !== gist(this.status)) {
      const { models } = await get("page/facts");
      // A router that has no replica has no facts, but it lists the models that a request would start one for.
      const isAtZero = !models.length && !status.wanted && Boolean(status.models?.length);
      this.#facts = isAtZero ? (await get("v1/models")).data.map(asFacts) : models;
      isList = isAtZero || status.wanted?.id === LIST_REVISION;
    }
    const models = isList ? this.#entries(status.models) : catalog(this.#facts, status.models ?? []);
    return { link: "open", status, isList, models: models.map((model) => ({ ...model, kind: kindOf(model) })) };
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

/** A line of /v1/models, as an entry of /page/facts. */
const asFacts = ({ id, parent, max_model_len }) => ({ name: id, isAdapter: !!parent, parent, context: max_model_len });

/** The names of a server with no list. If it has only one model, the state is shown only while that is at rest. */
function catalog(facts, statuses) {
  const [first] = statuses;
  if (statuses.length < 2 && !(first && ["Parked", "Waking", "Unloaded"].includes(stateOf(first)))) return facts;
  const byName = new Map(statuses.flatMap((status) => [status.name, ...status.names].map((name) => [name, status])));
  return facts.map((model) => ({ ...model, status: byName.get(model.name) }));
}

/** Undefined for a model that has never been loaded. */
function kindOf({ kind, status }) {
  return kind ?? Object.entries(KINDS).find(([capability]) => status?.capabilities.includes(capability))?.[1];
}

function isChanging({ phase, models = [] }) {
  return !["Serving", "Idle", "Failed"].includes(phase) || models.some(({ state }) => state === "Loading");
}

function gist({ phase, attempt, wanted, serving, models = [] }) {
  const states = models.map((each) => [each.name, each.state, each.revision]);
  return JSON.stringify([phase, attempt, wanted?.id, serving?.id, states]);
}

// Polls the server's status.

const REST_MS = 1000;
const SWITCHING_MS = 250;
const TIMEOUT_MS = 10_000;
const LOCKED = { link: "locked", status: null, models: [] };

export class Watch {
  /** connecting, open, locked (it wants a key) or offline. */
  link = "connecting";
  /** The latest answer of /status. */
  status = null;
  /** The models in the latest answer of /page/facts. */
  models = [];

  #api;
  #onChange;
  #timer;
  #round = 0;
  #sources = new Map();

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
    const isAtRest = this.link !== "open" || ["Serving", "Idle", "Failed"].includes(this.status.phase);
    this.#timer = setTimeout(() => document.hidden || this.refresh(), isAtRest ? REST_MS : SWITCHING_MS);
    this.#onChange();
  }

  async #ask(hasNewKey) {
    const get = (path) => this.#api.json(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const isNew = hasNewKey || this.link !== "open";
    if (isNew && !(await get("page/facts")).isAdmitted) return LOCKED;
    const status = await get("status");
    const models = isNew || gist(status) !== gist(this.status) ? (await get("page/facts")).models : this.models;
    return { link: "open", status, models };
  }
}

const gist = (status) => [status.phase, status.attempt, status.serving?.id].join();

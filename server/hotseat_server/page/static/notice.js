// Puts the server's state into words, and shows a switch as it goes.

import { byId, setText } from "./dom.js";
import { shortName, stateOf } from "./models.js";

const STEPS = { Preparing: 0, Leaving: 1, Draining: 1, Loading: 1, Checking: 2 };
const DOING = {
  Starting: "Starting the engine.",
  Preparing: "Fetching and checking its files.",
  Leaving: "Handing traffic to the other replicas.",
  Draining: "The old model is finishing its answers.",
  Loading: "Loading its weights.",
  Checking: "Testing its answers.",
};
const HELD = "Requests wait meanwhile, and are then answered.";
const GOOD_NEWS_MS = 6000;

export class Notice {
  /** The revision that is being switched to, until it serves or the switch is abandoned. */
  #coming = null;
  /** The revision last seen serving. */
  #seat = null;
  /** How the latest switch ended, while that is shown. */
  #outcome = null;
  #shown = "";
  #dismissed = "";

  constructor() {
    byId("switch-dismiss").onclick = () => {
      this.#dismissed = this.#shown;
      byId("switch").hidden = true;
    };
  }

  /** With a list of models, the notice is about the chosen one. */
  show({ link, status, models, isList }, chosen) {
    const news = link === "open" ? this.#describe(status, models, chosen, isList) : describeLink(link);
    const progress = news.tone === "busy" && (isList ? chosen?.status : status)?.progress;
    this.#shown = [news.title, news.detail, status?.attempt].join();
    if (this.#shown !== this.#dismissed) this.#dismissed = "";

    setText(byId("state"), news.state);
    byId("state").dataset.tone = news.stateTone ?? news.tone;
    byId("switch").dataset.tone = news.tone;
    byId("switch").hidden = !news.title || Boolean(this.#dismissed);
    setText(byId("switch-title"), news.title ?? "");
    setText(byId("switch-detail"), news.detail ?? "");
    byId("switch-dismiss").hidden = news.state !== "Ready";
    byId("switch-steps").hidden = news.step === undefined;
    [...byId("switch-steps").children].forEach((item, at) => (item.ariaCurrent = at === news.step ? "step" : null));
    showProgress(progress);
  }

  #describe(status, models, chosen, isList) {
    const { phase, wanted, serving, error } = status;
    if (phase === "Stopping") return { state: "Stopping", tone: "bad", title: "The server is shutting down" };
    const isChosenAway = chosen?.status && chosen.status.state !== "Loaded" && serving && serving.id === wanted?.id;
    if (isList && chosen) return describeEntry(chosen.status, error);
    // With no list, the header is about the server, which is ready wherever the chosen model is.
    if (isChosenAway) return { ...describeEntry(chosen.status, error), state: "Ready", stateTone: "good" };
    if (error) {
      [this.#coming, this.#outcome, this.#seat] = [null, null, serving ?? this.#seat];
      return describeFailure(status);
    }
    if (!wanted) {
      [this.#coming, this.#outcome, this.#seat] = [null, null, null];
      if (phase !== "Idle") return { state: phase, tone: "busy" };
      const detail = models.length ? "Choose one, and your first request loads it." : "An admin can load one.";
      return { state: "Idle", tone: "idle", title: "No model is loaded", detail };
    }
    if (wanted.id !== serving?.id) {
      const isSwitch = Boolean(serving ?? this.#seat) && wanted.id !== this.#seat?.id;
      this.#seat = serving ?? this.#seat;
      if (isSwitch) this.#coming = wanted;
      return describeSwitch(status, isSwitch);
    }
    this.#settle(serving);
    return { state: "Ready", tone: "good", stateTone: "good", ...(this.#outcome?.until > Date.now() && this.#outcome) };
  }

  #settle(serving) {
    const name = shortName(serving.source);
    if (this.#seat && this.#seat.id !== serving.id) {
      this.#outcome = { title: `Now serving ${name}`, until: Date.now() + GOOD_NEWS_MS };
    } else if (this.#coming && this.#coming.id !== serving.id) {
      // A load through the admin routes reports its failure to its caller, and leaves none in the status.
      const title = `The switch to ${shortName(this.#coming.source)} was given up`;
      this.#outcome = { tone: "idle", title, detail: `${name} still answers.`, until: Infinity };
    }
    [this.#coming, this.#seat] = [null, serving];
  }
}

function describeLink(link) {
  if (link === "locked") return { state: "Locked", tone: "idle" };
  return { state: "Offline", tone: "bad", title: "The server cannot be reached", detail: "This page keeps trying." };
}

function describeEntry(model, serverError) {
  const [name, state, { error }] = [shortName(model.name), stateOf(model), model];
  if (state === "Failed") return { state, tone: "bad", title: `Could not load ${name}`, detail: error?.message };
  if (state === "Waking" || state === "Loading") {
    return { state, tone: "busy", title: `${state} ${name}`, detail: HELD };
  }
  const usual = state === "Loaded" ? { state: "Ready", stateTone: "good" } : { state, stateTone: "idle" };
  if (serverError && !serverError.revision) {
    return { ...usual, tone: "bad", title: "The server's settings cannot be used", detail: serverError.message };
  }
  if (error) return { ...usual, tone: "bad", title: `Could not switch ${name}`, detail: error.message };
  if (state === "Loaded") return { ...usual, tone: "good" };
  const detail = `Your next request ${state === "Parked" ? "wakes" : "loads"} it.`;
  return { ...usual, tone: "idle", title: `${name} is ${state.toLowerCase()}`, detail };
}

function describeSwitch({ phase, wanted, serving, ready }, isSwitch) {
  const held = ready || isSwitch ? HELD : "";
  return {
    state: isSwitch ? "Switching" : "Loading",
    tone: "busy",
    title: `${isSwitch ? "Switching to" : "Loading"} ${shortName(wanted.source)}`,
    detail: `${DOING[phase] ?? ""} ${serving ? `${shortName(serving.source)} answers meanwhile.` : held}`.trim(),
    step: STEPS[phase] ?? 0,
  };
}

function describeFailure({ phase, wanted, serving, error }) {
  const name = wanted ? shortName(wanted.source) : "the model";
  let title = serving || phase !== "Failed" ? `Could not switch to ${name}` : `Could not load ${name}`;
  if (!error.revision) title = "The server's settings cannot be used";
  else if (error.revision === serving?.id) title = `${name} failed a check`;
  const detail = (after) => `${error.message} ${after}${error.transient ? " The server keeps trying." : ""}`;
  if (serving) {
    const after = `${shortName(serving.source)} still answers.`;
    return { state: "Ready", stateTone: "good", tone: "bad", title, detail: detail(after) };
  }
  if (phase === "Failed" || error.transient) {
    return { state: "No model", tone: "bad", title, detail: detail("No model answers.") };
  }
  return { state: "Recovering", stateTone: "busy", tone: "bad", title, detail: detail("A model is being loaded.") };
}

function showProgress(progress) {
  const row = byId("switch-progress");
  row.hidden = !progress?.totalBytes;
  if (row.hidden) return;
  const [unit, bytes, digits] = progress.totalBytes < 2 ** 30 ? ["MiB", 2 ** 20, 0] : ["GiB", 2 ** 30, 1];
  const [done, total] = [progress.doneBytes, progress.totalBytes].map((each) => (each / bytes).toFixed(digits));
  row.firstElementChild.value = progress.doneBytes / progress.totalBytes;
  setText(row.lastElementChild, `${progress.step} ${done} of ${total} ${unit}`);
}

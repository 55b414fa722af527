// Puts the parts together, and chooses the view that suits the server's state and its model.

import { Api } from "./api.js";
import { Chat } from "./chat.js";
import { Compare } from "./compare.js";
import { byId, count, hasKeyboard, setText } from "./dom.js";
import { setUpKey, showKeyProblem } from "./key.js";
import { ModelChoice } from "./models.js";
import { Notice } from "./notice.js";
import { Settings, ownDefaults } from "./settings.js";
import { load, save } from "./store.js";
import { Story, storyTokens } from "./story.js";
import { Watch } from "./watch.js";
import { Writer } from "./writer.js";

const api = new Api();
const watch = new Watch(api, onNews);
const notice = new Notice();
const choice = new ModelChoice(onNews);
const settings = new Settings();
const writer = new Writer({ api, watch, choice, settings, onChange: showView });
const views = { chat: new Chat(writer, settings), story: new Story(writer), compare: new Compare(api), locked: null };
const modes = { chat: byId("chat-mode"), story: byId("story-mode") };
let wishedMode = load("mode", "chat");
// layout.css has the same width. On a narrower screen, the settings cover the view.
const isWide = () => matchMedia("(width >= 56rem)").matches;

function onNews() {
  choice.offer(watch.models);
  notice.show(watch, choice.current);
  showKeyProblem(api, watch.link);
  showView();
  const { serving, device, backend } = watch.status ?? {};
  const context = choice.current?.context;
  const revision = choice.current?.status ? choice.current.status.revision : serving?.id;
  const about = [
    device && `On ${device}, with the ${backend} kernels.`,
    context && `A context of ${count(context, "token")}.`,
    `Revision ${revision}.`,
  ];
  setText(byId("server-about"), revision ? about.filter(Boolean).join(" ") : "");
}

function suitableView(kind) {
  if (watch.link === "locked") return "locked";
  if (kind === "embedding" || kind === "reranker") return "compare";
  return kind === "text" || wishedMode === "story" ? "story" : "chat";
}

function showView() {
  const model = choice.current;
  const shown = Object.keys(views).find((name) => !byId(name).hidden);
  // An answer that is being written stays in sight.
  const name = writer.isBusy ? shown : suitableView(model?.kind);
  for (const view of Object.values(views)) view?.update(model);
  const length = name === "story" && { max_tokens: storyTokens(model) };
  settings.showDefaults({ ...ownDefaults(model), ...model?.defaults, ...length });
  byId("model").hidden = name === "locked";
  byId("modes").hidden = !(name in modes);
  byId("generation").hidden = !(name in modes);
  modes.chat.disabled = name !== "chat" && (writer.isBusy || model?.kind === "text");
  modes.story.disabled = name !== "story" && writer.isBusy;
  if (name in modes) modes[name].checked = true;
  if (name === shown) return;

  const hasLostFocus = document.activeElement === document.body || byId(shown)?.contains(document.activeElement);
  for (const each of Object.keys(views)) byId(each).hidden = each !== name;
  if (hasLostFocus && hasKeyboard()) byId(name).querySelector("input, textarea").focus();
}

function showSettings(isOpen) {
  byId("settings").hidden = !isOpen;
  byId("toggle-settings").ariaExpanded = String(isOpen);
}

byId("modes").onchange = ({ target }) => {
  wishedMode = target.value;
  save("mode", wishedMode);
  if (!isWide()) showSettings(false);
  showView();
};

byId("toggle-settings").onclick = () => {
  showSettings(byId("settings").hidden);
  if (isWide()) save("hasSettingsOpen", !byId("settings").hidden);
};

addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  if (writer.isBusy) {
    writer.stop();
  } else if (!isWide() && !byId("settings").hidden) {
    showSettings(false);
    byId("toggle-settings").focus();
  }
});

const port = location.port || (location.protocol === "https:" ? 443 : 80);
byId("lite").search = new URLSearchParams({ local: 1, host: location.hostname, port });

showSettings(isWide() && load("hasSettingsOpen", true));
setUpKey(api, () => watch.refresh({ hasNewKey: true }));
watch.refresh();

// The API key: asked for when the server wants one, and changed in the settings.

import { byId, setText } from "./dom.js";
import { load, save } from "./store.js";

/** `onChange` resolves once the server has seen the new key. */
export function setUpKey(api, onChange) {
  const [field, first, remember] = ["key", "first-key", "remember"].map(byId);
  const kept = load("key", { key: "", isRemembered: false });
  api.key = field.value = kept.key;
  remember.checked = kept.isRemembered;

  async function use(key) {
    api.key = field.value = key.trim();
    save("key", { key: api.key, isRemembered: remember.checked }, { forTabOnly: !remember.checked });
    setText(byId("key-problem"), "");
    await onChange();
  }

  field.onchange = remember.onchange = () => use(field.value);
  byId("key-form").onsubmit = (event) => event.preventDefault();
  byId("locked").onsubmit = async (event) => {
    event.preventDefault();
    await use(first.value);
    if (byId("locked").hidden) first.value = "";
    else first.select();
  };
}

export function showKeyProblem(api, link) {
  setText(byId("key-problem"), link === "locked" && api.key ? "The server does not accept that key." : "");
}

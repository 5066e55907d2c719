// The form that takes the page's place while the key is missing or wrong.

import { get } from "./api.js";
import { byId } from "./dom.js";
import { currentKey, setKey } from "./key.js";
import { inWords } from "./notice.js";

const WRONG = "That key was refused. Unless it is given one, the daemon makes a new key at each start.";

export const isLocked = () => !byId("unlock").hidden;

/** The page is only hidden, so a message that was being written is still there afterwards. */
export function lock() {
  byId("dialog").close();
  byId("app").hidden = true;
  byId("unlock").hidden = false;
  byId("unlock-fault").textContent = currentKey() ? WRONG : "";
  byId("key").focus();
  byId("key").select();
}

export function unlock() {
  byId("key").value = "";
  byId("unlock").hidden = true;
  byId("app").hidden = false;
}

export function onKeyAccepted(accepted) {
  byId("unlock-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    byId("unlock-fault").textContent = "";
    setKey(byId("key").value);
    try {
      await get("sessions", { limit: 1 });
    } catch (error) {
      if (error.code !== "unauthorized") byId("unlock-fault").textContent = inWords(error);
      return;
    }
    accepted();
  });
}

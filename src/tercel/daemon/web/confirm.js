// Asking before something that cannot be undone.

import { byId } from "./dom.js";
import { inWords } from "./notice.js";

/** Resolves to whether `act` was carried out. If it fails, the dialog stays and says why. */
export function confirmed({ title, text, verb, act }) {
  const [dialog, yes, fault] = ["confirm", "confirm-yes", "confirm-fault"].map(byId);
  byId("confirm-title").textContent = title;
  byId("confirm-text").textContent = text;
  yes.textContent = verb;
  fault.textContent = "";
  let attempt = null;
  yes.onclick = async () => {
    attempt ??= act().then(
      () => true,
      (error) => {
        fault.textContent = inWords(error);
        attempt = null;
      },
    );
    if (await attempt) dialog.close();
  };
  byId("confirm-no").onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = async () => resolve(Boolean(await attempt));
  });
}

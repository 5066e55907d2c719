// Asking in a dialog: for a text, or before something that cannot be undone.

import { byId, fill, html } from "./dom.js";
import { inWords } from "./notice.js";

/**
 * Resolves to whether `act` was carried out. If it fails, the dialog stays and says why.
 * `fields` go under the `text`.
 */
export function confirmed({ title, text, fields, verb, kind = "danger", act }) {
  const [dialog, yes, fault] = ["dialog", "dialog-yes", "dialog-fault"].map(byId);
  fill(byId("dialog-title"), title);
  fill(byId("dialog-text"), text);
  fill(byId("dialog-fields"), fields);
  fill(yes, verb).className = `button ${kind}`;
  fill(fault);
  let attempt = null;
  byId("dialog-form").onsubmit = async (event) => {
    event.preventDefault();
    attempt ??= act().then(
      () => true,
      (error) => {
        fault.textContent = inWords(error);
        attempt = null;
      },
    );
    if (await attempt) dialog.close();
  };
  byId("dialog-form").oninput = () => fill(fault);
  byId("dialog-no").onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = async () => resolve(Boolean(await attempt));
  });
}

/** Ask for a text, which `save` gets. Enter saves it, and Shift+Enter starts a line. */
export function edited({ title, text, label, value = "", lines, save }) {
  const field = html("textarea", { "aria-label": label, rows: lines, dir: "auto", required: true });
  Object.assign(field, { value, autofocus: true });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
  field.addEventListener("input", () => {
    field.setCustomValidity(field.value.trim() ? "" : "Write something, or cancel.");
  });
  const act = () => save(field.value.trim());
  return confirmed({ title, text, fields: field, verb: "Save", kind: "primary", act });
}

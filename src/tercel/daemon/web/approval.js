// The question whether a turn's calls may run.

import { callCard } from "./call.js";
import { button, html } from "./dom.js";

const TYPED = {
  approve: /^(y|yes|yeah|yep|ok|okay|sure|approve|go ahead|do it)(,? please)?[.! ]*$/i,
  deny: /^(n|no|nope|deny|cancel)(,? thanks)?[.! ]*$/i,
};

/** `answer` gets true, false, or the ids of the calls that may run. `about` is for the cards. */
export function approvalForm(calls, about, answer) {
  const isSingle = calls.length === 1;
  const boxes = calls.map((call, index) => {
    const label = `Include call ${index + 1}, ${call.name}`;
    return html("input", { type: "checkbox", checked: true, "aria-label": label });
  });
  const cards = calls.map((call, index) => {
    const control = !isSingle && html("label", { class: "choice" }, boxes[index]);
    return callCard({ ...call, state: "waiting" }, { ...about, control });
  });
  const chosen = () => calls.filter((_, index) => boxes[index].checked).map((call) => call.id);
  return html(
    "fieldset",
    { class: "approval", "aria-label": "Approval" },
    cards,
    html(
      "div",
      { class: "actions" },
      html("p", null, isSingle ? "Run this call?" : "Run these calls?"),
      button(isSingle ? "Deny" : "Deny all", () => answer(false), "deny"),
      button(isSingle ? "Approve" : "Approve selected", () => answer(chosen()), "approve primary"),
    ),
  );
}

/** The button of `form` that a message stands for. One that says any more is a new request. */
export function typedButton(form, text) {
  const name = Object.keys(TYPED).find((one) => TYPED[one].test(text));
  return name ? form.querySelector(`.${name}`) : null;
}

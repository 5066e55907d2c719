// What the page says when something has failed, or when there is nothing to show.

import { button, html, icon } from "./dom.js";
import { count, sentence } from "./format.js";

/** An `ApiError` as `{title, text, tone}`. */
export function explain(error) {
  const said = [error.message, error.hint].filter(Boolean).map(sentence).join(" ");
  switch (error.code) {
    case "cancelled":
      return { title: "Stopped", text: "", tone: "plain" };
    case "interrupted":
      return { title: "Interrupted", text: "The daemon ended before this turn did.", tone: "warn" };
    case "idempotency_in_progress":
      return { title: "The first try has not ended", text: "Give it a moment.", tone: "warn" };
    case "overloaded": {
      const text = `Its queue is full. Try again in ${count(error.retrySeconds ?? 1, "second")}.`;
      return { title: "The daemon is busy", text, tone: "warn" };
    }
    case "unreachable":
      return { title: "No answer from the daemon", text: "", tone: "bad" };
    case "unauthorized":
      return { title: "The key was refused", text: "", tone: "bad" };
    case "session_not_found":
      return { title: "This session is gone", text: "A message starts a new one.", tone: "warn" };
    case "approval_not_found": {
      const text = "It was answered or withdrawn somewhere else.";
      return { title: "That approval was no longer waiting", text, tone: "warn" };
    }
    case "E_BAD_CASE":
      return { title: "That call does not fit its tool", text: said, tone: "warn" };
    case "E_NOT_FOUND":
      return { title: "That node is gone", text: "It was forgotten somewhere else.", tone: "warn" };
    default:
      return { title: `Failed with ${error.code}`, text: said, tone: "bad" };
  }
}

export function inWords(error) {
  const { title, text } = explain(error);
  return `${title}. ${text}`.trim();
}

export function notice({ title, text, tone, symbol = "alert" }, retry, label = "Try again") {
  return html(
    "div",
    { class: `notice ${tone}` },
    icon(symbol),
    html("p", null, html("strong", null, title), " ", text),
    retry ? button(label, retry) : null,
  );
}

export function empty(title, ...text) {
  return html("div", { class: "empty" }, html("h2", null, title), html("p", null, text));
}

// Watching whether the daemon answers and its model is ready.

import { get, trouble } from "./api.js";
import { announce } from "./announce.js";
import { byId, fill } from "./dom.js";
import { sentence } from "./format.js";
import { notice } from "./notice.js";

const READY = { label: "Ready", tone: "good", waitSeconds: 10 };
const LOADING = {
  label: "Loading",
  tone: "warn",
  symbol: "busy",
  title: "The model is loading.",
  text: "A first start downloads it too. A message sent now waits for it.",
  waitSeconds: 1,
};
const GONE = {
  label: "Offline",
  tone: "bad",
  title: "The daemon does not answer.",
  text: "Check that tercel serve is running. This page reconnects by itself.",
  waitSeconds: 2,
};

/** `onBack` is called when the daemon answers again. */
export function watchStatus(onBack) {
  let shown, timer;

  function show(state) {
    clearTimeout(timer);
    timer = setTimeout(check, state.waitSeconds * 1000);
    if (shown && state.title === shown.title) return;
    const before = shown;
    shown = state;
    byId("status").textContent = state.label;
    byId("status").className = `status ${state.tone}`;
    fill(byId("banner"), state !== READY && notice(state));
    if (before && state === READY) announce("The daemon is ready.");
    if (before === GONE) onBack();
  }

  async function check() {
    if (!document.hidden) show(await get("ready").then(() => READY, stateAfter));
  }

  trouble.addEventListener("unreachable", () => show(GONE));
  document.addEventListener("visibilitychange", check);
  check();
}

function stateAfter(error) {
  if (error.code === "unreachable") return GONE;
  if (error.message === "the model is loading") return LOADING;
  const title = `${sentence(error.message).replace(/\.$/, "")}.`;
  const text = "The daemon's log says more.";
  return { label: "Not ready", tone: "bad", title, text, waitSeconds: 10 };
}

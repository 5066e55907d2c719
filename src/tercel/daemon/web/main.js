// Putting the page together, and showing the view that its address names.

import { currentPlace, markCurrentLink } from "./address.js";
import { trouble } from "./api.js";
import { Chat } from "./chat.js";
import { byId } from "./dom.js";
import { takeKeyFromAddress } from "./key.js";
import { Memory } from "./memory.js";
import { Sessions } from "./sessions.js";
import { watchStatus } from "./status.js";
import { isLocked, lock, onKeyAccepted, unlock } from "./unlock.js";
import { Usage } from "./usage.js";

const chat = new Chat(() => sessions.refresh());
const sessions = new Sessions(chat);
// Each has `show(sessionId)`, `refresh()` and `focus()`.
const views = { chat, usage: new Usage(), memory: new Memory(() => sessions.refresh()) };
const currentView = () => views[currentPlace().view];

function navigate() {
  const { view, sessionId } = currentPlace();
  for (const name of Object.keys(views)) byId(name).hidden = name !== view;
  setMenu(false);
  markCurrentLink();
  views[view].show(sessionId);
  views[view].focus();
  sessions.refresh();
}

function refresh() {
  if (isLocked()) return;
  sessions.refresh();
  currentView().refresh();
}

function resume() {
  unlock();
  refresh();
  currentView().focus();
}

/** On a narrow screen the sidebar takes the place of the view. */
function setMenu(isOpen) {
  byId("menu").setAttribute("aria-expanded", isOpen);
  byId("app").classList.toggle("menu-open", isOpen);
}

const isMenuOpen = () => byId("app").classList.contains("menu-open");

byId("menu").addEventListener("click", () => setMenu(!isMenuOpen()));
byId("app").addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || !isMenuOpen()) return;
  setMenu(false);
  byId("menu").focus();
});
byId("skip").addEventListener("click", () => {
  setMenu(false);
  currentView().focus();
});
// A link to the place that is shown changes no address, so no event would follow it.
byId("sidebar").addEventListener("click", (event) => {
  if (event.target.closest("a")?.hash === location.hash) navigate();
});
addEventListener("hashchange", (event) => {
  if (!takeKeyFromAddress()) return navigate();
  history.replaceState(null, "", event.oldURL); // A new link, after a restart: stay in place.
  resume();
});
document.addEventListener("visibilitychange", () => {
  if (document.hidden || isLocked()) return;
  sessions.refresh();
  if (currentView() === chat) chat.refresh();
});
trouble.addEventListener("unauthorized", lock);
onKeyAccepted(resume);

takeKeyFromAddress();
unlock();
navigate();
watchStatus(refresh);

// The chat view: which conversation is shown, and the box to write in.

import { chatAddress, currentPlace, markCurrentLink } from "./address.js";
import { Conversation } from "./conversation.js";
import { edited } from "./dialog.js";
import { byId, fill } from "./dom.js";
import { keep, recall } from "./tab.js";

const NEAR_END_PIXELS = 48;
const IDS = ["prompt", "supervised", "send", "stop", "scroller", "transcript"];
const [prompt, supervised, send, stop, scroller, transcript] = IDS.map(byId);

export class Chat {
  #current = null;
  #running = new Set();
  #follows = true;
  #onActivity;

  /** `onActivity` is called when the list of sessions may have changed. */
  constructor(onActivity) {
    this.#onActivity = onActivity;
    this.#wireComposer();
    this.#followTheEnd();
    byId("rename").addEventListener("click", () => {
      const conversation = this.#current;
      const save = (name) => conversation.rename(name);
      edited({ title: "Rename this session", label: "Name", value: conversation.title, lines: 2, save });
    });
  }

  get open() {
    return currentPlace().view === "chat" && this.#current?.id ? this.#current : null;
  }

  get running() {
    return [...this.#running].filter((conversation) => conversation.id);
  }

  /** Show a session, or with null a new one. */
  show(id) {
    const known = [this.#current, ...this.#running];
    const live = id && known.find((one) => one?.id === id && one.isLive);
    this.#current = live || this.#open(id);
    this.#follows = Boolean(id);
    fill(transcript, this.#current.element);
    this.#draw();
  }

  /** After the daemon was out of reach, or the tab out of sight. */
  refresh() {
    this.#current.refresh();
  }

  focus() {
    // On a touch screen, focusing the box would cover half of the page with a keyboard.
    (matchMedia("(pointer: coarse)").matches ? byId("chat-title") : prompt).focus();
  }

  deleted(id) {
    for (const conversation of this.#running) {
      if (conversation.id === id) this.#running.delete(conversation);
    }
    if (this.#current?.id === id) this.show(null);
  }

  #open(id) {
    const conversation = new Conversation(id, {
      onChange: (one) => this.#changed(one),
      onExample: (text) => {
        this.#write(text);
        prompt.focus();
      },
    });
    if (!id) conversation.isSupervised = recall("supervised") === "true";
    conversation.load();
    return conversation;
  }

  #changed(conversation) {
    if (conversation.isRunning) this.#running.add(conversation);
    else this.#running.delete(conversation);
    if (conversation === this.#current) this.#draw();
    this.#onActivity();
  }

  #draw() {
    const { id, title, isRunning, isLoaded, isAsking, isSupervised } = this.#current;
    const hadFocus = document.activeElement;
    byId("chat-title").textContent = title;
    byId("rename").hidden = !id || !isLoaded;
    prompt.placeholder = isAsking ? "Type yes or no, or something else" : "Ask for something";
    supervised.checked = isSupervised;
    send.hidden = isRunning;
    stop.hidden = !isRunning;
    send.setAttribute("aria-disabled", !isLoaded);
    if (currentPlace().view !== "chat") return;
    // The button that began or ended the turn has gone.
    const isLost = hadFocus === document.body || hadFocus.hidden || hadFocus.matches(":disabled");
    if (isLost) this.focus();
    document.title = `${title} · tercel`;
    if (id !== currentPlace().sessionId) history.replaceState(null, "", chatAddress(id));
    markCurrentLink();
  }

  #submit() {
    const text = prompt.value.trim();
    if (!text || this.#current.isRunning || !this.#current.isLoaded) return;
    this.#write("");
    this.#follows = true;
    this.#current.send(text);
  }

  #write(text) {
    if (prompt.value !== text) prompt.value = text;
    keep("draft", text);
    prompt.style.height = "";
    if (text && prompt.scrollHeight) prompt.style.height = `${prompt.scrollHeight}px`;
  }

  #wireComposer() {
    prompt.value = recall("draft");
    prompt.addEventListener("input", () => this.#write(prompt.value));
    prompt.addEventListener("focus", () => this.#write(prompt.value));
    prompt.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#submit();
    });
    supervised.addEventListener("change", () => {
      keep("supervised", String(supervised.checked)); // For the next new chat.
      this.#current.supervise(supervised.checked);
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
    // Stop takes the place of Send, so a double click on Send would land on it.
    stop.addEventListener("click", (event) => event.detail > 1 || this.#current.stop());
    byId("chat").addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#current.stop();
    });
  }

  /** Keep the newest text in view, unless the reader has scrolled up. */
  #followTheEnd() {
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = scroller;
      if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) this.#follows = true;
      else if (scrollTop < lastTop) this.#follows = false;
      lastTop = scrollTop;
    });
    const observer = new ResizeObserver(() => {
      if (this.#follows) scroller.scrollTop = scroller.scrollHeight;
    });
    observer.observe(transcript);
    observer.observe(scroller);
  }
}

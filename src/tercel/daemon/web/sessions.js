// The list of past sessions: searched, a page at a time, each to open or to delete.
// It is one stop for Tab, and the arrow keys move among its rows.

import { chatAddress, markCurrentLink } from "./address.js";
import { announce } from "./announce.js";
import { get, remove } from "./api.js";
import { confirmed } from "./dialog.js";
import { byId, fill, html, icon } from "./dom.js";
import { count, moment, number } from "./format.js";
import { inWords } from "./notice.js";

const PAGE = 20;
const TYPING_MILLISECONDS = 200;
const ARROWS = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" };
const [list, search] = ["sessions", "sessions-query"].map(byId);

export class Sessions {
  #offset = 0;
  #latest = null;
  #shownAt = null;
  #chat;

  /** `chat` has the conversations that are open or running, which a page of the list may lack. */
  constructor(chat) {
    this.#chat = chat;
    let typing;
    search.addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.refresh(0), TYPING_MILLISECONDS);
    });
    list.addEventListener("focusin", (event) => makeTabStop(event.target.closest("li")));
    list.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(ARROWS, event.key)) return;
      event.preventDefault();
      event.target.closest("li")?.[ARROWS[event.key]]?.firstChild.focus();
    });
    for (const [id, step] of Object.entries({ newer: -PAGE, older: PAGE })) {
      byId(id).addEventListener("click", async () => {
        if (byId(id).getAttribute("aria-disabled") === "true") return;
        await this.refresh(Math.max(this.#offset + step, 0));
        list.scrollTop = 0;
      });
    }
  }

  async refresh(offset = this.#offset) {
    const q = search.value.trim();
    const asked = Promise.all([get("sessions", { offset, limit: PAGE, q }), get("approvals")]);
    this.#latest = asked;
    const [page, approvals, error] = await asked.catch((error) => [null, null, error]);
    if (asked !== this.#latest) return;
    if (error) {
      const isExplained = error.code === "unreachable" && list.children.length;
      byId("sessions-note").textContent = isExplained ? "" : inWords(error);
    } else if (offset && !page.data.length) {
      await this.refresh(offset - PAGE);
    } else {
      this.#offset = offset;
      this.#show(page, new Set(approvals.map((approval) => approval.session_id)), q);
    }
  }

  #show({ data, offset, total, has_more }, waiting, query) {
    const { open, running } = this.#chat;
    const pinned = new Set(query ? [] : [open, ...(offset ? [] : running)].filter(Boolean));
    const unlisted = [...pinned].filter(({ id }) => !data.some((one) => one.id === id));
    const rows = [...unlisted, ...data].map(({ id, name, title, last_used, turns }) => {
      const live = running.find((one) => one.id === id);
      const shown = name || title || live?.title || "Untitled";
      if (live) return this.#row(id, shown, "Running");
      if (waiting.has(id)) return this.#row(id, shown, "Needs approval", "warn");
      return this.#row(id, shown, last_used ? `${moment(last_used)} · ${count(turns, "turn")}` : "Open");
    });
    const focused = list.querySelector(":focus")?.id;
    fill(list, rows);
    markCurrentLink();
    const current = list.querySelector("[aria-current]")?.parentElement;
    makeTabStop(current ?? rows[0]);
    if (focused) (byId(focused) ?? byId("sessions-title")).focus();
    // Only when it has moved, so that a reader's own scrolling is left alone.
    const place = `${open?.id} ${rows.indexOf(current)}`;
    if (place !== this.#shownAt) current?.scrollIntoView({ block: "nearest" });
    this.#shownAt = place;

    const nothing = query ? "No session has those words." : "No sessions yet.";
    byId("sessions-note").textContent = rows.length ? "" : nothing;
    byId("pager").hidden = total <= PAGE;
    const span = `${number(offset + 1)}–${number(offset + data.length)} of ${number(total)}`;
    if (byId("page").textContent !== span) byId("page").textContent = span;
    // Not `disabled`, which would take the focus from the button that was just pressed.
    byId("newer").setAttribute("aria-disabled", offset === 0);
    byId("older").setAttribute("aria-disabled", !has_more);
  }

  #row(id, name, about, tone = "") {
    const link = html(
      "a",
      { id: `open-${id}`, href: chatAddress(id), title: name },
      html("span", { class: "session-name", dir: "auto" }, name),
      html("span", { class: `session-about ${tone}` }, about),
    );
    const attributes = {
      id: `delete-${id}`,
      type: "button",
      class: "button quiet square",
      "aria-label": `Delete ${name}`,
      onclick: () => this.#delete(id, name),
    };
    return html("li", null, link, html("button", attributes, icon("delete")));
  }

  async #delete(id, name) {
    const isDeleted = await confirmed({
      title: "Delete this session?",
      text: `“${name}” and all of its messages and marks will be gone for good.`,
      verb: "Delete",
      act: () => remove(`sessions/${id}`).catch(unlessGone),
    });
    if (!isDeleted) return;
    this.#chat.deleted(id);
    byId("sessions-title").focus();
    announce("The session is deleted.");
    await this.refresh();
  }
}

function makeTabStop(row) {
  for (const control of list.querySelectorAll("a, button")) {
    control.tabIndex = control.parentElement === row ? 0 : -1;
  }
}

function unlessGone(error) {
  if (error.code !== "not_found") throw error;
}

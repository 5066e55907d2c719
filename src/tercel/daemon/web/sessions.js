// The list of past sessions: a page at a time, each to open or to delete.

import { chatAddress, markCurrentLink } from "./address.js";
import { announce } from "./announce.js";
import { get, remove } from "./api.js";
import { confirmed } from "./confirm.js";
import { byId, fill, html, icon } from "./dom.js";
import { count, moment, number } from "./format.js";
import { inWords } from "./notice.js";

const PAGE = 20;

export class Sessions {
  #offset = 0;
  #latest = null;
  #running;
  #onDeleted;

  /** `running()` gives the conversations with a turn under way, which may not be stored yet. */
  constructor({ running, onDeleted }) {
    this.#running = running;
    this.#onDeleted = onDeleted;
    for (const [id, step] of Object.entries({ newer: -PAGE, older: PAGE })) {
      byId(id).addEventListener("click", async () => {
        if (byId(id).getAttribute("aria-disabled") === "true") return;
        await this.refresh(Math.max(this.#offset + step, 0));
        byId("sessions").scrollTop = 0;
      });
    }
  }

  async refresh(offset = this.#offset) {
    const asked = Promise.all([get("sessions", { offset, limit: PAGE }), get("approvals")]);
    this.#latest = asked;
    const [page, approvals, error] = await asked.catch((error) => [null, null, error]);
    if (asked !== this.#latest) return;
    if (error) {
      const isExplained = error.code === "unreachable" && byId("sessions").children.length;
      byId("sessions-note").textContent = isExplained ? "" : inWords(error);
    } else if (offset && !page.data.length) {
      await this.refresh(offset - PAGE);
    } else {
      this.#offset = offset;
      this.#show(page, new Set(approvals.map((approval) => approval.session_id)));
    }
  }

  #show({ data, offset, total, has_more }, waiting) {
    const running = new Map(this.#running().map(({ id, title }) => [id, { id, name: title }]));
    const unlisted = [...running.values()].filter(({ id }) => !data.some((one) => one.id === id));
    const rows = [...(offset ? [] : unlisted), ...data].map((session) => {
      const name = session.name || running.get(session.id)?.name || "Untitled";
      if (running.has(session.id)) return this.#row(session.id, name, "Running");
      if (waiting.has(session.id)) return this.#row(session.id, name, "Needs approval", "warn");
      const about = `${moment(session.last_used)} · ${count(session.turns, "turn")}`;
      return this.#row(session.id, name, about);
    });
    const focused = byId("sessions").querySelector(":focus")?.id;
    fill(byId("sessions"), rows);
    if (focused) (byId(focused) ?? byId("sessions-title")).focus();
    markCurrentLink();

    byId("sessions-note").textContent = rows.length ? "" : "No sessions yet.";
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
      { id: `open-${id}`, href: chatAddress(id) },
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
      text: `“${name}” and all of its messages will be gone for good.`,
      verb: "Delete",
      act: () => remove(`sessions/${id}`).catch(unlessGone),
    });
    if (!isDeleted) return;
    this.#onDeleted(id);
    byId("sessions-title").focus();
    announce("The session is deleted.");
    await this.refresh();
  }
}

function unlessGone(error) {
  if (error.code !== "not_found") throw error;
}

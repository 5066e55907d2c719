// One session: reading its history, and running its turns. A turn goes on while another is shown.

import { announce } from "./announce.js";
import { get, post, stream } from "./api.js";
import { button, fill, html } from "./dom.js";
import { shorten } from "./format.js";
import { empty, explain, inWords, notice } from "./notice.js";
import { Turn } from "./turn.js";

const PAGE = 200;
const MAX_TITLE_CHARACTERS = 60;

export class Conversation {
  title = "New chat";
  /** False while the history is being read, and if that has failed. */
  isLoaded = true;
  #isStored;
  #turns = [];
  #offset = 0;
  #run = null;
  #onChange;
  #head = html("div", { class: "transcript-head" });
  #list = html("ol", { class: "turns" });

  /** `id` is null for a new one. `onChange` hears of a new `id`, `title` or `isRunning`. */
  constructor(id, onChange) {
    this.id = id;
    this.#isStored = Boolean(id);
    this.#onChange = () => onChange(this);
    this.element = html("div", { class: "conversation" }, this.#head, this.#list);
    const words = "Each tool call shows here, with its arguments, its result and what the guards said.";
    if (id) this.title = "Session";
    else fill(this.#head, empty("What should the agent do?", words));
  }

  get isRunning() {
    return this.#run !== null;
  }

  /** Whether it shows something that reading it again would lose. */
  get isLive() {
    return this.isRunning || Boolean(this.#turns.at(-1)?.hasFailed);
  }

  async load() {
    this.isLoaded = false;
    try {
      await this.#read();
      this.isLoaded = true;
    } catch (error) {
      const isGone = error.code === "not_found";
      const shown = isGone ? { code: "session_not_found" } : error;
      if (isGone) this.#startOver();
      this.isLoaded = isGone;
      fill(this.#head, notice(explain(shown), !isGone && (() => this.load())));
      announce(inWords(shown));
    }
    this.#onChange();
  }

  send(prompt, { supervised }) {
    if (!this.#turns.length) fill(this.#head);
    if (!this.#isStored) this.title = shorten(prompt.replace(/\s+/g, " "), MAX_TITLE_CHARACTERS);
    this.#turns.at(-1)?.dropRetry();
    const turn = new Turn(prompt);
    this.#turns.push(turn);
    this.#list.append(turn.element);
    const body = { prompt, autonomy: supervised ? "supervised" : null, session_id: this.id };
    return this.#chat(turn, body, newKey());
  }

  /** Asking the daemon lets a running tool report back. Hanging up works before that can. */
  async stop() {
    const run = this.#run;
    if (!run) return;
    const canAsk = run.isAccepted && !run.isStopping;
    run.isStopping = true;
    if (canAsk) await post("cancel", { session_id: this.id }).catch(() => run.controller.abort());
    else run.controller.abort();
  }

  async #read() {
    const session = await get(`sessions/${this.id}`);
    const [page, [approval]] = await Promise.all([
      this.#pageBefore(session.message_count),
      get("approvals", { session_id: this.id }),
    ]);
    this.title = session.name || "Untitled";
    this.#turns = [];
    fill(this.#list);
    this.#prepend(page);
    if (approval) this.#offer(this.#turns.at(-1), approval);
  }

  /** The whole turns among the last messages before `end`. */
  async #pageBefore(end) {
    const offset = Math.max(end - PAGE, 0);
    if (end === 0) return { offset, turns: [] };
    const { data } = await get(`sessions/${this.id}/messages`, { offset, limit: end - offset });
    const start = offset && Math.max(data.findIndex((message) => message.role === "user"), 0);
    return { offset: offset + start, turns: Turn.from(data.slice(start)) };
  }

  #prepend({ offset, turns }) {
    this.#offset = offset;
    this.#turns.unshift(...turns);
    this.#list.prepend(...turns.map((turn) => turn.element));
    if (!this.#turns.length) fill(this.#head, empty("No messages yet", "Send the first one below."));
    else fill(this.#head, offset > 0 && button("Show earlier messages", () => this.#showEarlier()));
  }

  async #showEarlier() {
    const [offset, first] = [this.#offset, this.#turns[0].element];
    try {
      const page = await this.#pageBefore(offset);
      if (offset !== this.#offset) return; // An earlier click has brought it.
      this.#prepend(page);
      first.tabIndex = -1;
      first.focus();
    } catch (error) {
      fill(this.#head, notice(explain(error), () => this.#showEarlier()));
    }
  }

  async #chat(turn, body, key) {
    const error = await this.#play(turn, "chat", body, key);
    if (error) {
      if (error.code === "session_not_found" || !(await this.#survived(turn))) this.#startOver();
      // The same key, so that tools which ran unseen do not run again.
      const again = error.code === "session_not_found" ? { ...body, session_id: null } : body;
      const retry = () => this.isRunning || this.#chat(turn, again, again === body ? key : newKey());
      turn.fail(error, !turn.hasCalls && retry);
    }
    this.#end(error);
  }

  async #answer(turn, approval, approved) {
    const error = await this.#play(turn, `approvals/${approval.id}`, { approved }, newKey());
    if (error) {
      // Only the daemon knows whether the approval still waits. Asking twice is safe.
      await this.#read().catch(() => this.#offer(turn, approval));
      this.#turns.at(-1).fail(error);
    }
    this.#end(error);
  }

  #offer(turn, approval) {
    turn.ask(approval, (approved) => this.isRunning || this.#answer(turn, approval, approved));
  }

  /** Resolves to the failure, if there is one. The conversation is running until `#end`. */
  async #play(turn, path, body, idempotencyKey) {
    const run = (this.#run = { controller: new AbortController() });
    turn.begin();
    this.#onChange();
    const listener = {
      accepted: (id) => {
        [this.id, run.isAccepted] = [id, true];
        for (const other of this.#turns) if (other !== turn) other.withdraw();
        turn.accepted();
        this.#onChange();
      },
      text: (piece) => turn.text(piece),
      callStarted: (call) => turn.callStarted(call),
      callFinished: (call) => turn.callFinished(call),
    };
    try {
      const options = { signal: run.controller.signal, idempotencyKey };
      const reply = await stream(path, body, options, listener);
      this.#isStored = true;
      turn.settle(reply);
      if (reply.approval_id) {
        const [approval] = await get("approvals", { session_id: this.id });
        if (approval?.id === reply.approval_id) this.#offer(turn, approval);
      }
      announce(spoken(reply));
      return null;
    } catch (error) {
      return error;
    }
  }

  #end(error) {
    if (error) announce(inWords(error));
    this.#run = null;
    this.#onChange();
  }

  /** A new session whose first turn came to nothing is never stored, though it had an id. */
  async #survived(turn) {
    if (this.id && !this.#isStored) {
      const hasMessages = (session) => session.message_count > 0;
      this.#isStored =
        turn.hasCalls || (await get(`sessions/${this.id}`).then(hasMessages, () => false));
    }
    return this.#isStored;
  }

  #startOver() {
    this.id = null;
    this.#isStored = false;
  }
}

function spoken({ calls, response }) {
  const made = calls.map((call) => `${call.name} ${call.error ? "did not succeed" : "is done"}.`);
  return [...made, response].join(" ");
}

// `crypto.randomUUID` is missing where the daemon is reached over plain HTTP.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

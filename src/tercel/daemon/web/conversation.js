// One session: reading its history, and running its turns. A turn goes on while another is shown.

import { agent, readAgent } from "./agent.js";
import { announce } from "./announce.js";
import { get, patch, post, stream } from "./api.js";
import { button, fill, html } from "./dom.js";
import { shorten } from "./format.js";
import { explain, inWords, notice } from "./notice.js";
import { Turn } from "./turn.js";
import { welcome } from "./welcome.js";

const PAGE = 200;
const MAX_TITLE_CHARACTERS = 60;
const POLL_MILLISECONDS = 1000;
// After these the turn may yet have an end, which a repeat of its request fetches or goes on to.
const UNSETTLED = ["unreachable", "idempotency_in_progress", "turn_not_stored"];

export class Conversation {
  title = "New chat";
  /** False while the history is being read, and if that has failed. */
  isLoaded = true;
  /** Whether it asks before calls with side effects. */
  isSupervised = false;
  /** Whether a turn that this page did not start was under way at the last reading. */
  #isBusyElsewhere = false;
  #poll = null;
  #approval = null;
  #turns = [];
  #offset = 0;
  #run = null;
  #onChange;
  #onExample;
  #head = html("div", { class: "transcript-head" });
  #list = html("ol", { class: "turns" });

  /** `id` is null for a new one. `onChange` hears of a change in any public field. */
  constructor(id, { onChange, onExample }) {
    this.id = id;
    this.#onChange = () => onChange(this);
    this.#onExample = onExample;
    this.element = html("div", { class: "conversation" }, this.#head, this.#list);
    if (id) this.title = "Session";
  }

  get isAsking() {
    return this.#turns.some((turn) => turn.isAsking);
  }

  get isRunning() {
    return this.#run !== null;
  }

  /** Whether it shows something that reading it again would lose. */
  get isLive() {
    return this.isRunning || Boolean(this.#turns.at(-1)?.hasFailed);
  }

  async load() {
    if (!this.id) return readAgent().then(() => this.#greet(), () => {});
    this.isLoaded = false;
    try {
      await readAgent();
      await this.#read();
      this.isLoaded = true;
    } catch (error) {
      const isGone = error.code === "not_found";
      const shown = isGone ? { code: "session_not_found" } : error;
      if (isGone) this.id = null;
      this.isLoaded = isGone;
      fill(this.#head, notice(explain(shown), !isGone && (() => this.load())));
      announce(inWords(shown));
    }
    this.#onChange();
  }

  /** Take up what has changed elsewhere. If the daemon does not answer, the banner says so. */
  async refresh() {
    if (!this.isLoaded || !this.id) return this.load();
    const reading = this.#isBusyElsewhere ? this.#read(() => !this.isLive) : this.#describe();
    await reading.then(this.#onChange, () => {});
  }

  send(prompt) {
    if (this.#turns.some((turn) => turn.answerWith(prompt))) return;
    if (!this.#turns.length) fill(this.#head);
    if (!this.id) this.title = shorten(prompt.replace(/\s+/g, " "), MAX_TITLE_CHARACTERS);
    this.#turns.at(-1)?.dropRetry();
    const autonomy = this.isSupervised ? "supervised" : null;
    this.#chat(this.#append(new Turn(prompt)), { prompt, autonomy, session_id: this.id }, newKey());
  }

  async rename(name) {
    this.title = (await patch(`sessions/${this.id}`, { name })).name;
    this.#onChange();
  }

  /** This page's turns obey at once. The session keeps it for other tabs and clients. */
  async supervise(isSupervised) {
    this.isSupervised = isSupervised;
    if (!this.id) return;
    const autonomy = isSupervised ? "supervised" : "";
    await patch(`sessions/${this.id}`, { autonomy }).catch((error) => announce(inWords(error)));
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

  #greet() {
    if (!this.#turns.length) fill(this.#head, welcome(agent, this.#onExample));
  }

  async #describe() {
    const session = await get(`sessions/${this.id}`);
    this.title = session.name || "Untitled";
    this.isSupervised = session.autonomy === "supervised";
    return session;
  }

  async #read(isStillWanted = () => true) {
    const session = await this.#describe();
    const [page, [approval]] = await Promise.all([
      this.#pageBefore(session.message_count),
      get("approvals", { session_id: this.id }),
    ]);
    if (!isStillWanted()) return;
    this.#turns = [];
    fill(this.#list);
    this.#prepend(page);
    this.#isBusyElsewhere = session.running;
    clearTimeout(this.#poll);
    if (session.running) {
      this.#poll = setTimeout(() => this.element.isConnected && this.refresh(), POLL_MILLISECONDS);
    }
    const last = this.#turns.at(-1);
    if (last?.cutShort && session.running) last.begin();
    else if (approval) this.#offer(last, approval);
    else if (last?.cutShort) this.#offerAnew(last, last.cutShort);
    else this.#offerMark(last);
  }

  /** The whole turns among the last messages before `end`. */
  async #pageBefore(end) {
    const offset = Math.max(end - PAGE, 0);
    const data = [];
    // A page of large messages has fewer than were asked for.
    for (let at = offset; at < end; at = offset + data.length) {
      const page = await get(`sessions/${this.id}/messages`, { offset: at, limit: end - at });
      data.push(...page.data);
      if (!page.has_more) break;
    }
    const start = offset && Math.max(data.findIndex((message) => message.role === "user"), 0);
    return { offset: offset + start, turns: Turn.from(data.slice(start), offset + start) };
  }

  #prepend({ offset, turns }) {
    this.#offset = offset;
    this.#turns.unshift(...turns);
    this.#list.prepend(...turns.map((turn) => turn.element));
    fill(this.#head, offset > 0 && button("Show earlier messages", () => this.#showEarlier()));
    this.#greet();
  }

  #append(turn) {
    this.#turns.push(turn);
    this.#list.append(turn.element);
    return turn;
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
    if (error?.code === "idempotency_incomplete") return this.#end(await this.#recover(turn, error));
    if (error) await this.#reconcile(body);
    if (error?.code === "cancelled") this.#offerAnew(turn, error.code);
    else if (error) {
      const isGone = error.code === "session_not_found";
      if (isGone) this.id = null;
      // The same key, so that tools which ran unseen do not run again.
      const again = isGone ? [{ ...body, session_id: null }, newKey()] : [body, key];
      const canHelp = !turn.hasCalls || UNSETTLED.includes(error.code);
      turn.fail(error, canHelp && (() => this.isRunning || this.#chat(turn, ...again)));
    }
    this.#end(error);
  }

  /** The first try left no reply, so only the session can tell what came of it. */
  async #recover(turn, { sessionId }) {
    this.id = sessionId;
    await this.#read().catch(() => {});
    const last = this.#turns.at(-1);
    if (last === turn) this.#offerAnew(turn, "interrupted");
    else if (last?.prompt !== turn.prompt) this.#offerAnew(this.#append(turn), "interrupted");
    return { code: "interrupted" };
  }

  /** Not after a call: whether to repeat that is for a person to think about. */
  #offerAnew(turn, code) {
    const send = () => this.isRunning || this.send(turn.prompt);
    turn.fail({ code }, !turn.hasCalls && send, "Send anew");
  }

  /** The daemon undoes a turn that came to nothing: its new session, or its end to an approval. */
  async #reconcile({ session_id }) {
    if (this.id && !session_id) {
      const { code } = await get(`sessions/${this.id}`).catch((error) => error);
      if (code === "not_found") this.id = null;
    } else if (this.id && this.#approval) {
      const { turn, approval } = this.#approval;
      const [waiting] = await get("approvals", { session_id }).catch(() => []);
      if (waiting?.id === approval.id) this.#offer(turn, approval);
    }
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
    this.#approval = { turn, approval };
    turn.ask(approval, (approved) => this.isRunning || this.#answer(turn, approval, approved));
  }

  #offerMark(turn) {
    turn?.offerMark((position, calls) => post("marks", { session_id: this.id, position, calls }));
  }

  /** Resolves to the failure, if there is one. The conversation is running until `#end`. */
  async #play(turn, path, body, idempotencyKey) {
    const run = (this.#run = { controller: new AbortController() });
    turn.begin();
    this.#onChange();
    const listener = {
      accepted: (id) => {
        const isNew = !this.id;
        [this.id, run.isAccepted] = [id, true];
        if (isNew && this.isSupervised) this.supervise(true);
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
      turn.settle(reply);
      if (reply.approval_id) {
        const [approval] = await get("approvals", { session_id: this.id });
        if (approval?.id === reply.approval_id) this.#offer(turn, approval);
      }
      this.#offerMark(turn);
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
    if (this.#isBusyElsewhere) this.refresh();
  }
}

function spoken({ calls, response }) {
  const made = calls.map((call) => `${call.name} ${call.error ? "did not succeed" : "is done"}.`);
  return [...made, response].join(" ");
}

// `crypto.randomUUID` is missing where the daemon is reached over plain HTTP.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

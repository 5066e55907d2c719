// One message and all that came of it. An approval splits a turn into several replies.

import { approvalForm, typedButton } from "./approval.js";
import { callCard } from "./call.js";
import { fill, html, icon } from "./dom.js";
import { count } from "./format.js";
import { markControls } from "./mark.js";
import { explain, notice } from "./notice.js";
import { verdictList } from "./verdicts.js";

const LABELS = { blocked: "Blocked by a guard", error: "Ended in an error" };
const CUT_SHORT = ["cancelled", "interrupted"];

export class Turn {
  #calls = new Map();
  #verdicts = new Map();
  #reply = {};
  #isWorking = false;
  #cards = html("div", { class: "calls" });
  #text = html("p", { class: "answer", dir: "auto" });
  #approval = html("div");
  #foot = html("div", { class: "turn-foot" });
  #failure = html("div");
  #marking = html("div", { class: "marking" });

  constructor(prompt) {
    this.prompt = prompt;
    this.element = html(
      "li",
      { class: "turn" },
      html("h2", { class: "unseen" }, "You"),
      html("p", { class: "prompt", dir: "auto" }, prompt),
      html("h2", { class: "unseen" }, "Agent"),
      [this.#cards, this.#text, this.#approval, this.#foot, this.#failure, this.#marking],
    );
  }

  /** The turns that stored `messages` make, the first of which is at `offset`. */
  static from(messages, offset) {
    const turns = [];
    for (const [index, message] of messages.entries()) {
      const isPrompt = message.role === "user";
      if (isPrompt || !turns.length) turns.push(new Turn(isPrompt ? message.content : ""));
      if (!message.status) continue;
      const { content, tool_use } = message;
      turns.at(-1).settle({ ...message, response: content, tool_calls: tool_use, position: offset + index });
    }
    return turns;
  }

  get hasCalls() {
    return this.#calls.size > 0;
  }

  get hasFailed() {
    return this.#failure.hasChildNodes();
  }

  get isAsking() {
    return this.#approval.hasChildNodes();
  }

  /** The stored status of a turn that did not get to its end. */
  get cutShort() {
    return CUT_SHORT.find((status) => status === this.#reply.status);
  }

  /** A request is on its way, from here or from elsewhere. */
  begin() {
    this.#isWorking = true;
    this.#approval.firstChild?.setAttribute("disabled", "");
    fill(this.#failure);
    fill(this.#text);
    fill(this.#marking);
    this.#drawCalls();
    this.#drawFoot();
  }

  /** The daemon has taken the request. */
  accepted() {
    fill(this.#approval);
  }

  text(piece) {
    this.#text.append(piece);
  }

  callStarted(call) {
    this.callFinished({ ...call, state: "running" });
  }

  callFinished(call) {
    this.#calls.set(call.id, call);
    this.#drawCalls();
  }

  settle(reply) {
    this.#isWorking = false;
    this.#reply = reply;
    for (const call of reply.tool_calls ?? []) this.#calls.set(call.id, { ...call, state: "handed" });
    for (const call of reply.calls) this.#calls.set(call.id, call);
    // Guards check a call again after its approval, and mostly say the same.
    for (const verdict of reply.guards) this.#verdicts.set(JSON.stringify(verdict), verdict);
    fill(this.#failure, this.cutShort && notice(explain({ code: this.cutShort })));
    this.#drawCalls();
    this.#drawEnd();
  }

  /** Offer the approval that the turn waits for. */
  ask(approval, answer) {
    fill(this.#approval, approvalForm(approval.calls, this.#about(), answer));
    this.#drawEnd();
  }

  /** Offer to mark the decision. `store` gets the turn's position, and the right calls or null. */
  offerMark(store) {
    const { status, position } = this.#reply;
    if (!status || this.cutShort || this.isAsking || (status === "blocked" && !this.hasCalls)) return;
    const [firstCall] = this.#calls.values();
    fill(this.#marking, markControls((calls) => store(position, calls), firstCall));
  }

  /** Answer the approval if `text` is a yes or a no, and say whether it was. */
  answerWith(text) {
    const pressed = typedButton(this.#approval, text);
    pressed?.click();
    return Boolean(pressed);
  }

  dropRetry() {
    this.#failure.querySelector("button")?.remove();
  }

  /** The daemon has taken a later message, which ends the wait for approval. */
  withdraw() {
    if (!this.isAsking) return;
    fill(this.#approval);
    this.#drawEnd();
  }

  fail(error, retry, label) {
    this.#isWorking = false;
    for (const call of this.#calls.values()) {
      if (call.state === "running") call.state = "interrupted";
    }
    this.#approval.firstChild?.removeAttribute("disabled");
    this.#drawCalls();
    this.#drawFoot();
    fill(this.#failure, notice(explain(error), retry, label));
  }

  #about() {
    return { verdicts: [...this.#verdicts.values()], confidence: this.#reply.confidence };
  }

  #drawCalls() {
    const about = this.#about();
    // A call under way is stored as it would have to be read after a crash.
    const isUnderWay = (call) => this.#isWorking && call.error?.code === "E_INTERRUPTED";
    const calls = [...this.#calls.values()].map((call) => {
      return isUnderWay(call) ? { ...call, state: "running" } : call;
    });
    fill(this.#cards, calls.map((call) => callCard(call, about)));
  }

  #drawEnd() {
    const { status, response, calls } = this.#reply;
    const isOnCards =
      status === "tool" ||
      this.isAsking ||
      calls?.some((call) => call.error?.message === response);
    fill(this.#text, isOnCards || this.cutShort ? null : response);
    this.#drawFoot();
  }

  #drawFoot() {
    if (this.#isWorking) {
      fill(this.#foot, html("span", { class: "working" }, icon("busy"), "Working"));
      return;
    }
    const { status, trimmed } = this.#reply;
    const isWithdrawn = status === "approval" && !this.isAsking;
    const facts = [
      isWithdrawn ? "No longer waiting for approval" : LABELS[status],
      status && !this.hasCalls && !this.isAsking && "No tool was run",
      trimmed && `${count(trimmed, "earlier message")} did not fit the model's window`,
    ].filter(Boolean);
    const verdicts = this.#about().verdicts.filter((verdict) => !verdict.call_id);
    fill(
      this.#foot,
      facts.length > 0 && html("span", { class: "facts" }, facts.map((f) => html("span", null, f))),
      verdicts.length > 0 && verdictList(verdicts),
    );
  }
}

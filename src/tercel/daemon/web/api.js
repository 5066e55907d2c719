// Requests to the daemon. Every failure is an `ApiError`.

import { currentKey } from "./key.js";
import { readEvents } from "./sse.js";

const SESSION_HEADER = "X-Hawk-Session-ID";
const STREAMED_ERROR = /^error\[(.*?)\]: (.*?)(?:\nhint: (.*))?$/s;

/** Fires "unauthorized" and "unreachable", whichever request met them. */
export const trouble = new EventTarget();

export class ApiError extends Error {
  constructor(code, message, { hint, retrySeconds, sessionId } = {}) {
    super(message);
    Object.assign(this, { code, hint, retrySeconds, sessionId });
  }
}

export function get(path, query = {}) {
  const search = String(new URLSearchParams(query));
  return request("GET", search ? `${path}?${search}` : path);
}

export const post = (path, body) => request("POST", path, body);
export const patch = (path, body) => request("PATCH", path, body);
export const remove = (path) => request("DELETE", path);

/**
 * Run a turn, and resolve to its reply.
 * `listener` has `accepted(sessionId)`, `text(piece)`, `callStarted(call)` and `callFinished(call)`.
 */
export function stream(path, body, { signal, idempotencyKey }, listener) {
  const headers = { Accept: "text/event-stream", "Idempotency-Key": idempotencyKey };
  return guarded(async () => {
    const response = await send("POST", path, body, headers, signal);
    listener.accepted(response.headers.get(SESSION_HEADER));
    let outcome = unreachable();
    for await (const { name, data } of readEvents(response.body)) {
      if (name === "") listener.text(data);
      else if (name === "call_started") listener.callStarted(parse(data));
      else if (name === "call_finished") listener.callFinished(parse(data));
      else if (name === "done") outcome = parse(data);
      else if (name === "error") outcome = streamedError(data);
    }
    if (outcome instanceof ApiError) throw outcome;
    return outcome;
  }, signal);
}

function request(method, path, body) {
  return guarded(async () => {
    const text = await (await send(method, path, body)).text();
    return text ? parse(text) : null;
  });
}

async function guarded(work, signal) {
  const key = currentKey();
  try {
    return await work();
  } catch (cause) {
    if (signal?.aborted) throw new ApiError("cancelled", "the turn was cancelled.");
    const error = cause instanceof ApiError ? cause : unreachable();
    // The refusal of an earlier key says nothing about this one.
    if (key === currentKey()) trouble.dispatchEvent(new Event(error.code));
    throw error;
  }
}

async function send(method, path, body, extraHeaders, signal) {
  const headers = { "X-Tercel-Extensions": "1", ...extraHeaders };
  // Not `Authorization`, which a proxy's own login may need.
  if (currentKey()) headers["X-API-Key"] = currentKey();
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`v1/${path}`, options);
  if (!response.ok) throw await refusal(response);
  return response;
}

async function refusal(response) {
  const { status, headers } = response;
  const body = (await response.json().catch(() => null)) ?? {};
  if (body.ready === false) return new ApiError("not_ready", body.reason);
  if (!body.code && status >= 502) return unreachable(); // A proxy answered in its place.
  return new ApiError(body.code ?? `HTTP ${status}`, body.error ?? "the request was refused.", {
    hint: body.details,
    retrySeconds: Number(headers.get("Retry-After")) || undefined,
    sessionId: headers.get(SESSION_HEADER),
  });
}

function streamedError(text) {
  const [, code, message, hint] = STREAMED_ERROR.exec(text) ?? [null, "error", text];
  return new ApiError(code, message, { hint });
}

const unreachable = () => new ApiError("unreachable", "the daemon does not answer.");

/** Keeps the digits of a large integer: a person must approve the very number that a tool gets. */
function parse(text) {
  return JSON.parse(text, (_name, value, context) => {
    const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
    return isRounded && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
  });
}

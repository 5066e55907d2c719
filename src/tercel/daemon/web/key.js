// The daemon's key, from the link that `tercel serve` prints or from what a person pastes.

import { keep, recall } from "./tab.js";

const IN_LINK = /^(?:https?:\/\/[^#]*)?#key=(.*)$/s;

export const currentKey = () => recall("key");

/** Take a key, or a link that holds one. */
export function setKey(given) {
  const text = given.trim();
  const linked = IN_LINK.exec(text)?.[1];
  const key = linked === undefined ? text : decode(linked);
  // No key has other characters, and `fetch` would throw on some instead of getting its 401.
  keep("key", key.replace(/[^!-~]/g, "?"));
}

/** Move a key out of the address bar, and say whether there was one. */
export function takeKeyFromAddress() {
  if (!IN_LINK.test(location.hash)) return false;
  setKey(location.hash);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// Telling screen readers what has happened. A reply is announced whole, never word by word.

import { byId, html } from "./dom.js";
import { shorten } from "./format.js";

const MAX_CHARACTERS = 1000;

export function announce(text) {
  // A new element, so that the same words are announced again.
  byId("announcer").replaceChildren(html("p", null, shorten(text, MAX_CHARACTERS)));
}

// Numbers, times and values as people read them.

// They reorder or hide the text around them. Joiners stay, since scripts and emoji need them.
const INVISIBLE = /(?![\u200c\u200d])[\p{Cf}\u007f-\u009f\u2028\u2029]/gu;

export const number = (value) => value.toLocaleString();
export const compact = (value) => value.toLocaleString(undefined, { notation: "compact" });
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Rounds down, so that only certainty reads as 100%. */
export const percent = (share) => `${Math.floor(share * 100 + 1e-9)}%`;

export function latency(milliseconds) {
  if (milliseconds < 1) return "<1 ms";
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  return `${(milliseconds / 1000).toFixed(1)} s`;
}

/** The time if it is today, else the date. */
export function moment(timestamp) {
  const [then, now] = [new Date(timestamp), new Date()];
  if (then.toDateString() === now.toDateString()) {
    return then.toLocaleTimeString(undefined, { timeStyle: "short" });
  }
  const year = then.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return then.toLocaleDateString(undefined, { day: "numeric", month: "short", year });
}

/** A date of the daemon's statistics, which are in UTC. */
export function day(date) {
  const style = { day: "numeric", month: "short", timeZone: "UTC" };
  return new Date(date).toLocaleDateString(undefined, style);
}

/** JSON in which nothing is invisible, on one line if that is short. */
export function exact(value) {
  const lines = JSON.stringify(value, null, 2);
  const line = lines.replace(/,\n */g, ", ").replace(/\n */g, "");
  return (line.length <= 60 ? line : lines).replace(INVISIBLE, escaped);
}

/** At most `length` characters, the last of them an ellipsis if any were left out. */
export function shorten(text, length) {
  const start = Array.from(text.slice(0, 2 * length + 1));
  return start.length > length ? `${start.slice(0, length - 1).join("").trimEnd()}…` : text;
}

function escaped(character) {
  const units = character.split("").map((unit) => unit.charCodeAt(0).toString(16));
  return units.map((unit) => `\\u${unit.padStart(4, "0")}`).join("");
}

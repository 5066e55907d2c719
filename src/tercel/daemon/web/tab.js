// What a tab keeps over a reload. Not localStorage: the next program on this port could read that.

const kept = new Map();

export function recall(name) {
  try {
    return kept.get(name) ?? sessionStorage.getItem(`tercel.1.${name}`) ?? "";
  } catch {
    return "";
  }
}

export function keep(name, text) {
  kept.set(name, text);
  try {
    sessionStorage.setItem(`tercel.1.${name}`, text);
  } catch {
    // The browser forbids storage, so it lasts until the reload.
  }
}

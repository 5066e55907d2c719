// The page's places, as they stand after the "#" of its address.

const SESSION = /^#\/chat\/(?!\.\.?$)([\w.-]{1,128})$/;

export const chatAddress = (id) => (id ? `#/chat/${id}` : "#/");

/** Where the address leads, as `{view, sessionId}`. An unknown one leads to a new chat. */
export function currentPlace() {
  const view = ["usage", "memory"].find((name) => location.hash === `#/${name}`) ?? "chat";
  return { view, sessionId: SESSION.exec(location.hash)?.[1] ?? null };
}

export function markCurrentLink() {
  const { view, sessionId } = currentPlace();
  const here = view === "chat" ? chatAddress(sessionId) : location.hash;
  for (const link of document.querySelectorAll("nav a")) {
    if (link.hash === here) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
}

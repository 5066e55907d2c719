// Making elements. A string always becomes a text node, so nothing is ever read as markup.

export const byId = (id) => document.getElementById(id);

/** `attributes` may hold listeners, as `onclick`. Null and false are left out, children too. */
export function html(tag, attributes, ...children) {
  return build(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function icon(name) {
  const attributes = { class: `icon icon-${name}`, "aria-hidden": "true" };
  return svg("svg", attributes, svg("use", { href: `#icon-${name}` }));
}

export function button(label, onclick, kind = "") {
  return html("button", { type: "button", class: `button ${kind}`, onclick }, label);
}

/** Replace what `element` holds. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

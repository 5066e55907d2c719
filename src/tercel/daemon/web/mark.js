// Marking a turn's first decision right, or giving the right one. The daemon stores it as a case.

import { agent } from "./agent.js";
import { announce } from "./announce.js";
import { confirmed } from "./dialog.js";
import { button, fill, html } from "./dom.js";
import { exact } from "./format.js";
import { inWords } from "./notice.js";

/** `store` gets the right calls, or null for those that were made, and resolves to the stored ones. */
export function markControls(store, firstCall) {
  const outcome = html("span", { class: "muted" });
  const tell = (text) => {
    fill(outcome, text);
    announce(text);
  };
  const save = async (calls) => {
    const names = (await store(calls)).map((call) => call.name);
    tell(`Saved as a case: ${names.join(", ") || "no call"}`);
  };
  return [
    button("Mark right", () => save(null).catch((error) => tell(inWords(error))), "link"),
    button("Correct it", () => correct(firstCall, save), "link"),
    outcome,
  ];
}

function correct(made, save) {
  const options = agent.tools.map(({ name }) => html("option", { selected: name === made?.name }, name));
  const choice = html("select", { onchange: drawFields }, html("option", { value: "" }, "No call"), options);
  const fields = html("div");
  function drawFields() {
    const { properties = {}, required = [] } = agent.tools[choice.selectedIndex - 1]?.parameters ?? {};
    const values = new Map(Object.entries(choice.value === made?.name ? made.arguments : {}));
    const field = ([name, schema]) => argumentField(name, schema, required.includes(name), values.get(name));
    fill(fields, Object.entries(properties).map(field));
  }
  function act() {
    const filled = [...fields.querySelectorAll("[name]")].filter(({ value }) => value !== "");
    const values = Object.fromEntries(filled.map(({ name, value }) => [name, value]));
    return save(choice.value ? [{ name: choice.value, arguments: values }] : []);
  }
  drawFields();
  return confirmed({
    title: "What should it have called?",
    text: "This is saved as a case to evaluate and learn from. Nothing is run.",
    fields: [html("label", { class: "field" }, "Tool", choice), fields],
    verb: "Save",
    kind: "primary",
    act,
  });
}

/** Each value goes as text, which the daemon reads by the parameter's type. */
function argumentField(name, schema, isRequired, value = "") {
  const text = (one) => (typeof one === "string" ? one : exact(one));
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  const options = choices && ["", ...choices].map((one) => html("option", { value: text(one) }, text(one)));
  const control = html(options ? "select" : "input", { name, dir: "auto", required: isRequired }, options);
  control.value = text(value);
  return html("label", { class: "field" }, isRequired ? name : `${name} (optional)`, control);
}

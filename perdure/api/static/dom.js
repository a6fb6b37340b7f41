// Elements are built node by node, so whatever a user, a model or a tool wrote can only ever be text.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), reported(value));
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = build(document.createElement(tag || "div"), attributes, children);
  element.classList.add(...classes);
  return element;
}

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function toast(text) {
  const note = h(".toast", { onclick: () => note.remove() }, text);
  (document.querySelector("dialog[open]") ?? document.getElementById("toasts")).append(note);
  setTimeout(() => note.remove(), 9000);
}

export const reported = (action) => async (...given) => {
  try {
    await action(...given);
  } catch (error) {
    if (error.name !== "AbortError") toast(error.message);
  }
};

// Ignores an action while it is still under way, so that a double click does it once.
export function oneAtATime(action) {
  let isUnderWay = false;
  return async (...given) => {
    if (isUnderWay) return;
    isUnderWay = true;
    try {
      await action(...given);
    } finally {
      isUnderWay = false;
    }
  };
}

export const button = (label, onclick, kind = "quiet") => h(`button.${kind}`, { type: "button", onclick: oneAtATime(onclick) }, label);
export const badge = (text, tone = "plain", title) => h(`span.badge.${tone}`, { title }, text);
export const empty = (text) => h("p.empty", {}, text);
export const muted = (...children) => h("span.muted", {}, children);
export const field = (label, input) => h("label.field", {}, h("span", {}, label), input);
export const number = (value) => value.toLocaleString("en");
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const day = (time) => new Date(time).toLocaleDateString([], { dateStyle: "medium" });

export function form(selector, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    return submit(Object.fromEntries(new FormData(event.target)), event.target);
  };
  return h(`form${selector}`, { onsubmit }, children);
}

// `load` gives what is inside, and is called only when it is opened.
export function fold(selector, summary, load) {
  const body = h(".body");
  const ontoggle = async () => details.open && fill(body, await load());
  const details = h(`details${selector}`, { ontoggle }, h("summary", {}, summary), body);
  return details;
}

export function dialog(title, ...children) {
  const close = button("Close", () => box.close());
  const box = h("dialog", { onclose: () => box.remove() }, h("header", {}, h("h2", {}, title), close), children);
  document.body.append(box);
  box.showModal();
  box.querySelector("input, textarea")?.focus();
  return box;
}

// Numbers keep their digits, which a double would round. A browser that cannot do that shows the text as it is.
export function pretty(text) {
  const exact = (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value);
  try {
    return JSON.stringify(JSON.parse(text, exact), null, 2);
  } catch {
    return text;
  }
}

export function diff(text) {
  const tones = { "+": "added", "-": "removed", "@": "muted" };
  const lines = text.split("\n").slice(2);
  if (!lines.length) return empty("The text did not change.");
  return h("pre.diff", {}, lines.map((line) => h(`.${tones[line[0]] ?? "same"}`, {}, line)));
}

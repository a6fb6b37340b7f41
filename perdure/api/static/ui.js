// The parts that views are made of. Nothing here parses markup, so whatever a user, a model or a tool wrote stays text.
import { focusOn } from "./focus.js";
import { h as element } from "./vendor/preact.js";
import { useLayoutEffect, useRef, useState } from "./vendor/preact-hooks.js";

// `kind` is a component, or a tag with its classes, as in "span.muted".
export function h(kind, props, ...children) {
  if (typeof kind !== "string") return element(kind, props, ...children);
  const [tag, ...classes] = kind.split(".");
  return element(tag || "div", { ...props, class: [...classes, props?.class].filter(Boolean).join(" ") || null }, ...children);
}

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);
export const empty = (...children) => h("p.empty", {}, children);
export const muted = (...children) => h("span.muted", {}, children);
export const field = (label, input) => h("label.field", {}, h("span", {}, label), input);
export const number = (value) => value.toLocaleString("en");
export const dollars = (value) => (value === null ? "price unknown" : `$${value.toFixed(value && value < 1 ? 4 : 2)}`);
export const when = (time, timeZone) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short", timeZone });
export const counted = (count, thing) => `${number(count)} ${thing}${count === 1 ? "" : "s"}`;
export const stat = (value, label) => h(".stat", {}, h("strong", {}, value), muted(label));
export const bound = (value, set) => ({ value, onInput: ({ target }) => set(target.value) });

// Characters that hide, or that turn the text around them, as JSON's escapes.
const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
const visible = (text) => text.replace(/[\p{Cf}\u2028\u2029]/gu, (found) => found.split("").map(escaped).join(""));

// Numbers keep their digits, which a double would round. A browser that cannot do that shows the text as it is.
export function pretty(text) {
  const exact = (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value);
  try {
    return visible(JSON.stringify(JSON.parse(text, exact), null, 2));
  } catch {
    return visible(text);
  }
}

// It scrolls sideways where it must, so the keyboard has to reach it.
export function table(name, head, rows) {
  const line = (tag) => (cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  const whole = h("table", {}, h("thead", {}, line("th")(head)), h("tbody", {}, rows.map(line("td"))));
  return h(".scrolls", { tabindex: 0, role: "group", "aria-label": name }, whole);
}

export function diff(lines) {
  const tones = { "+": "added", "-": "removed", "@": "muted" };
  if (!lines.length) return empty("The text did not change.");
  return h("pre.diff", {}, lines.map((line) => h(`.${tones[line[0]] ?? "same"}`, {}, line)));
}

export function toast(text) {
  const note = Object.assign(document.createElement("div"), { className: "toast", role: "alert", textContent: text, onclick: () => note.remove() });
  (document.querySelector("dialog[open]") ?? document.getElementById("toasts")).append(note);
  setTimeout(() => note.remove(), 9000);
}

// Has every view read its data again.
export const refresh = () => dispatchEvent(new Event("refresh"));

// An action that is ignored while it is under way, tells of its failure, and is followed by a refresh.
function useAction(action) {
  const [guard, [isBusy, setBusy]] = [useRef(false), useState(false)];
  const act = async (...given) => {
    if (guard.current) return;
    setBusy((guard.current = true));
    try {
      await action(...given);
    } catch (error) {
      toast(error.message);
    } finally {
      setBusy((guard.current = false));
      refresh();
    }
  };
  return [act, isBusy];
}

function Button({ action, kind, hasMoved, children }) {
  const [act, isBusy] = useAction(action);
  const onClick = ({ detail: clicks }) => {
    if (clicks > 1) return; // A quick action is over before the second click of a double click.
    if (clicks === 1 && hasMoved) return; // A key counts as no click, and goes to the focus wherever that has moved.
    act();
  };
  return h(`button.${kind}`, { type: "button", "aria-busy": isBusy, "aria-disabled": hasMoved, onClick }, children);
}

function Form({ selector, action, children }) {
  const [act, isBusy] = useAction(action);
  const onSubmit = (event) => {
    event.preventDefault();
    act(Object.fromEntries(new FormData(event.target)), event.target);
  };
  return h(`form${selector}`, { onSubmit, "aria-busy": isBusy }, children);
}

function Picker({ label, action, ...options }) {
  const [input, [act, isBusy]] = [useRef(), useAction(action)];
  const onChange = ({ target }) => {
    const files = [...target.files];
    target.value = "";
    if (files.length) act(files);
  };
  return [
    h("button", { type: "button", "aria-busy": isBusy, onClick: () => isBusy || input.current.click() }, label),
    h("input", { type: "file", hidden: true, ref: input, onChange, ...options }),
  ];
}

function Fold({ selector, summary, body, startsOpen }) {
  const [isOpen, setOpen] = useState(Boolean(startsOpen));
  const onToggle = ({ target }) => setOpen(target.open);
  return h(`details${selector}`, { open: isOpen, onToggle }, h("summary", {}, summary), isOpen && h(".body", {}, body()));
}

export function Dialog({ title, onClose, large, children }) {
  const box = useRef();
  useLayoutEffect(() => {
    const dialog = box.current;
    dialog.showModal();
    dialog.querySelector("input, textarea")?.focus();
    return () => dialog.close(); // That gives the focus back to its button.
  }, []);
  const hasText = () => [...box.current.querySelectorAll("textarea")].some(({ value, defaultValue }) => value !== defaultValue);
  const mayClose = () => !box.current.querySelector('form[aria-busy="true"]') && (!hasText() || confirm("Discard what you have typed?"));
  const header = h("header", {}, h("h2", {}, title), button("Close", () => mayClose() && onClose()));
  return h("dialog", { ref: box, onClose, onCancel: (event) => mayClose() || event.preventDefault(), class: large && "large", "aria-label": title }, header, children);
}

// A button that opens a dialog. `body` is given the way to close it.
export function Opener({ label, title, kind, large, body }) {
  const [isOpen, setOpen] = useState(false);
  const onClose = () => setOpen(false);
  return [button(label, () => setOpen(true), kind), isOpen && h(Dialog, { title, onClose, large }, body(onClose))];
}

export const button = (label, action, kind = "quiet", hasMoved) => h(Button, { key: label, action, kind, hasMoved }, label);
// A button that stays the same element, and so keeps the focus, when its label changes.
export const toggle = (label, action) => h(Button, { action, kind: "quiet" }, label);
// It shows only to the keyboard, and takes that past a long list to what `selector` finds.
export const skip = (label, selector) => h("button.skip", { type: "button", onClick: () => focusOn(document.querySelector(selector)) }, label);
export const form = (selector, action, ...children) => h(Form, { selector, action }, children);
export const picker = (label, action, options) => h(Picker, { label, action, ...options });
// `body` is called only while it is open.
export const fold = (selector, summary, body, options) => h(Fold, { selector, summary, body, ...options });

// The budget and the checks of an agent, a template or the tenant. `save` is given only the field that has changed.
import { badge, dollars, field, form, h, muted, Opener } from "./ui.js";

export function budgetButton(label, whose, budget, save) {
  const amount = (name, text) => field(text, h("input", { name, type: "number", min: 0, step: "any", defaultValue: budget?.[name] ?? "" }));
  const store = (close) => async ({ per_run, per_day, on_limit }) => {
    await save({ budget: per_run || per_day ? { per_run: per_run ? Number(per_run) : null, per_day: per_day ? Number(per_day) : null, on_limit } : {} });
    close();
  };
  const option = (value) => h("option", { value, defaultSelected: value === budget?.on_limit }, value);
  const body = (close) =>
    form(
      ".stack",
      store(close),
      amount("per_run", "Dollars a run"),
      amount("per_day", "Dollars a day"),
      field("At the limit", h("select", { name: "on_limit" }, ["fail", "wait"].map(option))),
      h("button.primary", {}, "Set the budget"),
    );
  return h(Opener, { label, title: `The budget of ${whose}`, body });
}

function checksButton(whose, checks, save) {
  const store = (close) => ({ text }) => save({ checks: JSON.parse(text) }).then(close);
  const written = JSON.stringify(checks, (_, value) => value ?? undefined, 2);
  const body = (close) =>
    form(
      ".stack",
      store(close),
      field("As JSON", h("textarea.code", { name: "text", defaultValue: written })),
      muted('For example: [{"on": "output", "rubric": "It names no price."}]'),
      h("button.primary", {}, "Set the checks"),
    );
  return h(Opener, { label: "Edit checks", title: `The checks of ${whose}`, body });
}

// Without `save`, they are only shown.
export function limits(whose, { budget, checks }, save) {
  const amounts = [budget?.per_run && `${dollars(budget.per_run)} a run`, budget?.per_day && `${dollars(budget.per_day)} a day`].filter(Boolean);
  const named = (checks ?? []).map((check) => badge(`${check.on}: ${check.name ?? check.tool ?? "rubric"}`));
  return [
    h(".row.wrap", {}, h("span.grow", {}, amounts.length ? `Budget: ${amounts.join(", ")}` : "No budget"), save && budgetButton("Edit budget", whose, budget, save)),
    h(".row.wrap", {}, h(".row.wrap.grow", {}, named.length ? ["Checks", named] : "No checks"), save && checksButton(whose, checks ?? [], save)),
  ];
}

// Each template's rollout, and how its canary compares.
import { get, post } from "./api.js";
import { Loaded, shown, useLive } from "./hooks.js";
import { badge, button, dollars, empty, h, muted, number } from "./ui.js";

const COLUMNS = {
  Failed: (each) => `${((100 * each.failed_runs) / each.runs).toFixed(1)}%`,
  "Steps a run": (each) => (each.steps / each.runs).toFixed(1),
  "Seconds a run": (each) => (each.seconds / each.runs).toFixed(1),
  "Cost a run": (each) => dollars(each.cost && each.cost / each.runs),
};

function comparison(versions) {
  const cells = (each) => [`v${each.version}`, number(each.runs), ...Object.values(COLUMNS).map((of) => (each.runs ? of(each) : "–"))];
  const head = h("tr", {}, ["Version", "Runs", ...Object.keys(COLUMNS)].map((name) => h("th", {}, name)));
  const rows = versions.map((each) => h("tr", {}, cells(each).map((cell) => h("td", {}, cell))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows));
}

function card({ name, version, canary, rollout, agents }) {
  const route = `/templates/${name}`;
  const moveAll = (to, path, body) => async () => {
    if (!confirm(`Put all ${number(agents)} agents of ${name} on version ${to}?`)) return;
    if ((await get(route)).canary !== canary) throw new Error("Its canary has changed meanwhile. Look again.");
    await post(`${route}/${path}`, body);
  };
  return h(
    ".card.template",
    { key: name },
    h(
      "header.wrap",
      {},
      h("strong", {}, name),
      badge(`v${version}`, "good"),
      canary && badge(`v${canary} for ${Math.round(100 * rollout)}%`, "warn"),
      h("span.grow", {}, muted(`${number(agents)} ${agents === 1 ? "agent" : "agents"}`)),
      canary && h(".row", {}, button("Roll back", moveAll(version, "rollback", { version })), button("Promote", moveAll(canary, "promote"), "primary")),
    ),
    canary && h(Loaded, { load: () => get(`${route}/comparison`), about: [version, canary], seconds: 30, draw: comparison }),
  );
}

export const Templates = () =>
  shown(useLive(() => get("/templates/"), "templates", { seconds: 15 }), (all) =>
    all.length ? all.map(card) : empty("No templates yet. “perdure apply” makes one."),
  );

// Each template's rollout, how its canary compares, and its budget and checks.
import { get, post, send } from "./api.js";
import { auditOf } from "./audit.js";
import { Loaded, QUIET_SECONDS, shown, useLive } from "./hooks.js";
import { limits } from "./limits.js";
import { badge, button, counted, dollars, empty, field, fold, form, h, muted, number, Opener, table, toggle } from "./ui.js";

const COLUMNS = {
  Failed: (each) => `${((100 * each.failed_runs) / each.runs).toFixed(1)}%`,
  "Blocked by checks": (each) => number(each.checks_blocked + each.checks_failed),
  "Steps a run": (each) => (each.steps / each.runs).toFixed(1),
  "Seconds a run": (each) => (each.seconds / each.runs).toFixed(1),
  "Cost a run": (each) => dollars(each.cost && each.cost / each.runs),
};

function comparison(versions) {
  const cells = (each) => [`v${each.version}`, number(each.runs), number(each.waiting_runs), ...Object.values(COLUMNS).map((of) => (each.runs ? of(each) : "–"))];
  const held = (each) => each.waiting_runs > 0 && h("p.waits", {}, `v${each.version} has ${counted(each.waiting_runs, "run")} waiting for ${each.waiting_for.join("; ")}`);
  return [table("Versions", ["Version", "Ended", "Waiting", ...Object.keys(COLUMNS)], versions.map(cells)), versions.map(held)];
}

function card({ name, version, canary, rollout, agents, paused, latest, changed_at }) {
  const [route, all] = [`/templates/${name}`, `${counted(agents, "agent")} of ${name}`];
  const change = async (method, path, body) => {
    if ((await get(route)).changed_at !== changed_at) throw new Error("The template has changed meanwhile. Look again.");
    await send(method, route + path, body);
  };
  const moveAll = (to, path, body) => () => confirm(`Put all ${all} on version ${to}?`) && change("POST", path, body);
  const pauseOrResume = () => confirm(`${paused ? "Resume" : "Pause"} all ${all}?`) && post(`${route}/${paused ? "resume" : "pause"}`);
  const widen = (close) =>
    form(
      ".stack",
      ({ share }) => change("POST", "/promote", { rollout: share / 100 }).then(close),
      field(`Per cent of the ${all}`, h("input", { name: "share", type: "number", min: 1, max: 100, required: true, defaultValue: Math.round(100 * rollout) })),
      h("button.primary", {}, "Set the share"),
    );
  const others = () => get(`${route}/versions`).then((found) => found.map((each) => each.version).filter((each) => each !== version));
  const rollBack = (close) => {
    const choice = (to) => button(`Version ${to}`, async () => (await moveAll(to, "/rollback", { version: to })()) !== false && close());
    return h(Loaded, { load: others, about: latest, draw: (found) => h(".row.wrap", {}, found.map(choice)) });
  };
  const current = () => get(`${route}/versions`, { before: version + 1, limit: 1 });
  const editor = ([{ agent }]) => {
    const save = async (fields) => confirm(`This makes a new version for all ${all}. Go on?`) && change("PUT", "", { agent: { ...agent, ...fields } });
    return [limits(name, agent, !canary && save), canary && muted("End the canary to change these.")];
  };
  return h(
    ".card.template",
    { key: name, id: `template-${name}` },
    h(
      "header.wrap",
      {},
      h("strong", {}, name),
      badge(`v${version}`, "good"),
      canary && badge(`v${canary} for ${Math.round(100 * rollout)}%`, "warn"),
      paused && badge("paused", "warn"),
      h("span.grow", {}, muted(counted(agents, "agent"))),
      toggle(paused ? "Resume" : "Pause", pauseOrResume),
      !canary && latest > 1 && h(Opener, { label: "Roll back", title: `Put ${name} on another version`, body: rollBack }),
      canary && [
        h(Opener, { label: "Widen", title: `Give version ${canary} to more agents`, body: widen }),
        button("Roll back", moveAll(version, "/rollback", { version })),
        button("Promote", moveAll(canary, "/promote"), "primary"),
      ],
    ),
    canary && h(Loaded, { load: () => get(`${route}/comparison`), about: [version, canary], seconds: QUIET_SECONDS, isCostly: true, draw: comparison }),
    fold(".history", "Budget and checks", () => h(Loaded, { load: current, about: version, draw: editor })),
    auditOf(`template:${name}`),
  );
}

export const Templates = () =>
  shown(useLive(() => get("/templates/"), "templates"), (all) =>
    all.length ? all.toSorted((a, b) => b.paused - a.paused).map(card) : empty("No templates yet. “perdure apply” makes one."),
  );

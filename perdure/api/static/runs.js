// An agent's runs, each as a timeline of its steps. A long one shows its latest, and loads the rest when asked.
import { get, post } from "./api.js";
import { shown, useLive, usePaged } from "./hooks.js";
import { duration, status, stepRow, textIn } from "./steps.js";
import { button, dollars, empty, fold, h, muted, when } from "./ui.js";

const RECENT_STEPS = 5;

function Steps({ agent, run }) {
  const row = (step, index) => stepRow(agent, step, { isRecent: index < RECENT_STEPS, isLatest: index === 0 && !run.completed_at });
  return shown(usePaged(`/runs/${run.id}/steps`, {}, { size: 25 }), ({ items, more }) => [more, items.map(row).reverse()]);
}

function Details({ agent, run }) {
  const route = `/runs/${run.id}`;
  const load = () => Promise.all([get(route), get(`${route}/standing`), get(`${route}/messages`, { limit: 1 })]);
  const wait = ({ description, since, due_at, deferred }) =>
    h("p.waits", {}, `${deferred ? "Still expects" : "Waiting for"} ${description}`, muted(` since ${when(since)}`, due_at && `, until ${when(due_at)}`));
  return shown(useLive(load, run.id), ([{ waits, cost }, standing, [first]]) => [
    first?.content && h(".quote", {}, textIn(first.content).slice(0, 300)),
    h(Steps, { agent, run }),
    waits.map(wait),
    run.metadata.error && h("p.over", {}, run.metadata.error.message),
    h(
      ".row.wrap",
      {},
      h("span.muted.grow", {}, `${dollars(cost)}${run.completed_at ? "" : " so far"} · ${run.id}`),
      ["failed", "cancelled"].includes(run.status) && button("Retry", () => post(`${route}/retry`)),
      standing.workflow_url && h("a", { href: standing.workflow_url, target: "_blank", rel: "noreferrer" }, "Open in Temporal"),
    ),
  ]);
}

function runRow(agent, run) {
  const summary = [
    status(run.stop_reason === "requires_approval" ? "paused" : run.status, run.stop_reason ?? run.status),
    h("span.grow", {}, when(run.created_at), run.conversation_id && muted(" · in a further conversation")),
    run.total_duration_ns > 0 && h("span.figure.muted", {}, duration(run.total_duration_ns / 1e6)),
  ];
  return fold(".line", summary, () => h(Details, { agent, run }), { key: run.id, startsOpen: run.status === "running" });
}

export const Runs = ({ agent }) =>
  shown(usePaged("/runs/", { agent_id: agent.id }), ({ items, more }) =>
    items.length ? h(".card.lines", {}, items.map((run) => runRow(agent, run)), more) : empty("No runs yet."),
  );

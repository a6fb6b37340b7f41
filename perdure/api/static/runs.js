// An agent's runs, each with its steps.
import { get } from "./api.js";
import { shown, useLive, usePaged } from "./hooks.js";
import { duration, status, stepRow, textIn } from "./steps.js";
import { empty, fold, h, muted, when } from "./ui.js";

function Details({ agent, run }) {
  const route = `/runs/${run.id}`;
  const load = () => Promise.all([get(`${route}/steps`, { order: "asc", limit: 1000 }), get(`${route}/standing`), get(`${route}/messages`, { limit: 1 })]);
  return shown(useLive(load, run.id), ([steps, standing, [first]]) => [
    first?.content && h(".quote", {}, textIn(first.content).slice(0, 300)),
    standing.waits_for && h("p.waits", {}, `Waiting for ${standing.waits_for}`),
    run.metadata.error && h("p.over", {}, run.metadata.error.message),
    steps.map((step, index) => stepRow(agent, step, index)),
    h(
      ".row.wrap",
      {},
      h("span.muted.grow", {}, run.id),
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
  return fold(".line", summary, () => h(Details, { agent, run }), { key: run.id, startsOpen: !run.completed_at });
}

export const Runs = ({ agent }) =>
  shown(usePaged("/runs/", { agent_id: agent.id }), ({ items, more }) =>
    items.length ? h(".card.lines", {}, items.map((run) => runRow(agent, run)), more) : empty("No runs yet."),
  );

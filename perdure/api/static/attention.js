// What needs a person, each with the way to deal with it.
import { get, post, send } from "./api.js";
import { AgentLink } from "./approvals.js";
import { ending } from "./chat.js";
import { shown, useLive, usePaged } from "./hooks.js";
import { budgetButton } from "./limits.js";
import { promptButton } from "./steps.js";
import { badge, button, counted, dollars, empty, fold, h, muted, number, when } from "./ui.js";

const [MOST_APPROVALS, NEAR_LIMIT] = [100, 0.8];
const WAITS = { provider: "a provider", budget: "a budget", hold: "a paused agent", callback: "a late result", workflow: "a workflow", worker: "a tool" };

const line = (key, ...children) => h(".row.wrap.line.item", { key }, children);

const failure = (run) =>
  h(
    ".row.failure",
    { key: run.id },
    h(".grow", {}, h(AgentLink, { id: run.agent_id, view: "runs" }), muted(` · ${when(run.created_at)}`), h("p.over", {}, run.metadata.error?.message ?? ending(run))),
    promptButton(async () => (await get(`/runs/${run.id}/steps`, { limit: 1 }))[0]),
  );

const FailedRuns = ({ stop_reason }) =>
  shown(usePaged("/runs/", { statuses: "failed", stop_reason }, { size: 3 }), ({ items, more }) => [
    muted("The latest that failed this way, retried or not:"),
    items.map(failure),
    more,
  ]);

function failures({ stop_reason, runs, agents, templates }, since) {
  const retryAll = async () => {
    const wanted = { stop_reason, since, until: new Date().toISOString() };
    const { retried, skipped, remaining } = await post("/runs/retry", { ...wanted, dry_run: true });
    if (!confirm(`Retry ${counted(retried.length + remaining, "run")}? Each goes on from its failed step, and calls its model. Left out: ${skipped.length}.`)) return;
    for (let done = { remaining: 1 }; done.remaining; ) done = await post("/runs/retry", { ...wanted, after: done.last_id });
  };
  const toTemplate = (name) => button(`Template ${name}`, () => document.getElementById(`template-${name}`)?.querySelector("button").focus());
  const summary = [badge("failed", "bad"), h("span.grow", {}, `${counted(runs, "run")} of ${counted(agents, "agent")}: ${stop_reason.replaceAll("_", " ")}`)];
  const body = () => [h(".row.wrap", {}, button("Retry all", retryAll, "primary"), templates.map(toTemplate)), h(FailedRuns, { stop_reason })];
  return fold(".line", summary, body, { key: stop_reason, startsOpen: true });
}

function waiting({ kind, count, oldest }) {
  const row = (run, index) =>
    h("div", { key: index }, h(AgentLink, { id: run.agent_id, conversation: run.conversation_id }), muted(` since ${when(run.since)}, for ${run.description}`));
  const summary = [badge("waiting", "warn"), h("span.grow", {}, `${counted(count, "run")} for ${WAITS[kind]}`)];
  return fold(".line", summary, () => [oldest.map(row), count > oldest.length && muted(`These are the oldest ${oldest.length}.`)], { key: kind });
}

function nearLimit(who, { budget, spent_today }, save) {
  const spent = h("span.grow", {}, who, ` has spent ${dollars(spent_today)} of ${dollars(budget.per_day)} today`);
  return [badge("budget", "warn"), spent, budgetButton("Raise the limit", typeof who === "string" ? "the tenant" : "this agent", budget, save)];
}

function draw([found, approvals, tenant]) {
  const { paused_agent_ids: paused, paused_agents } = found;
  const ofAgent = (each) => line(each.agent_id, nearLimit(h(AgentLink, { id: each.agent_id }), each, (fields) => send("PATCH", `/agents/${each.agent_id}`, fields)));
  const isTenantNear = tenant.budget?.per_day && tenant.spent_today >= NEAR_LIMIT * tenant.budget.per_day;
  const lines = [
    approvals.length > 0 &&
      line("approvals", badge("approval", "warn"), h("a.grow", { href: "#/approvals" }, `${approvals.length < MOST_APPROVALS ? "" : "At least "}${counted(approvals.length, "call")} to answer`)),
    isTenantNear && line("tenant", nearLimit("The tenant", tenant, ({ budget }) => send("PUT", "/budget", budget))),
    ...found.near_limits.map(ofAgent),
    ...found.waiting.map(waiting),
    ...paused.map((id) => line(`paused ${id}`, badge("paused", "warn"), h("span.grow", {}, h(AgentLink, { id })), button("Resume", () => post(`/agents/${id}/resume`)))),
    paused_agents > paused.length && line("paused", muted(`${number(paused_agents - paused.length)} more are paused.`)),
    ...found.failures.map((group) => failures(group, found.failed_since)),
  ].filter(Boolean);
  return h(".card.lines.attention", {}, lines.length ? lines : empty("Nothing needs a person."));
}

export const Attention = () => shown(useLive(() => Promise.all([get("/attention"), get("/approvals/", { limit: MOST_APPROVALS }), get("/budget")]), "attention"), draw);

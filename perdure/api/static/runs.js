import { get, paged, post } from "./api.js";
import { badge, button, dialog, empty, field, fold, form, h, muted, number, oneAtATime, when } from "./dom.js";

const TONES = { completed: "good", success: "good", failed: "bad", cancelled: "plain" };

const status = (name, label = name) => badge(label.replaceAll("_", " "), TONES[name] ?? "warn");
const duration = (milliseconds) => (milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`);
const textIn = (value) => (typeof value === "string" ? value : Array.isArray(value) ? value.map(textIn).join("\n") : (value?.text ?? JSON.stringify(value, null, 2)));

// The three providers' requests, as a list that a person can read.
function readable(request) {
  const entry = (role, text) => h(".entry", {}, h("header", {}, badge(role)), h("pre", {}, text));
  const item = ({ role, type, content, ...rest }) =>
    entry(role ?? type, [content && textIn(content), Object.keys(rest).length && JSON.stringify(rest, null, 2)].filter(Boolean).join("\n"));
  const system = request.system ?? request.instructions;
  return [system && entry("system", textIn(system)), (request.messages ?? request.input).map(item)];
}

async function showPrompt(step) {
  const { request_json, exact } = await get(`/steps/${step.id}/trace`);
  dialog(
    "The prompt that was sent",
    h(".row", {}, exact ? badge("exact", "good") : badge("differs: something in it was erased", "warn"), muted(`${step.model_handle} · ${when(step.created_at)}`)),
    fold(".event.raw", "The whole request, as JSON", () => h("pre", {}, JSON.stringify(request_json, null, 2))),
    readable(request_json),
  ).classList.add("large");
}

function showFork(agent, step) {
  const fork = async ({ model, system, run }) => {
    const changed = { model: model === step.model_handle ? null : model, system: system || null };
    const { id } = await post(`/steps/${step.id}/fork`, { ...changed, run: Boolean(run) });
    box.close();
    location.hash = `#/${id}`;
  };
  const box = dialog(
    "Fork at this step",
    form(
      ".stack",
      oneAtATime(fork),
      muted(`A new agent with the blocks, facts and window that ${agent.name} had then.`),
      field("Model", h("input", { name: "model", value: step.model_handle, required: true })),
      field("Other instructions", h("textarea", { name: "system", rows: 4, placeholder: "Leave empty to keep those of that time" })),
      h("label.row", {}, h("input", { type: "checkbox", name: "run" }), "Take the step again now. Its tools really run."),
      h("button.primary", {}, "Fork"),
    ),
  );
}

function stepRow(agent, step, index) {
  const cached = step.prompt_tokens && Math.round((100 * step.cached_input_tokens) / step.prompt_tokens);
  const figures = [
    step.completed_at && duration(Date.parse(step.completed_at) - Date.parse(step.created_at)),
    `${number(step.prompt_tokens)} in`,
    `${cached}% cached`,
    `${number(step.completion_tokens)} out`,
    step.cost === null ? "price unknown" : `$${step.cost.toFixed(4)}`,
  ];
  return h(
    ".step",
    {},
    h(".row", {}, h("strong", {}, step.kind === "summary" ? "Summary" : `Step ${index + 1}`), step.status !== "success" && status(step.status), h(".grow"), button("Prompt", () => showPrompt(step)), step.kind === "reply" && button("Fork", () => showFork(agent, step))),
    muted(figures.filter(Boolean).join(" · ")),
    step.error_data && h("p.over", {}, step.error_data.message),
  );
}

function runRow(agent, run) {
  const summary = [
    status(run.stop_reason === "requires_approval" ? "paused" : run.status, run.stop_reason ?? run.status),
    h("span.grow", {}, when(run.created_at), run.conversation_id && muted(" · in a further conversation")),
    run.total_duration_ns && h("span.figure.muted", {}, duration(run.total_duration_ns / 1e6)),
  ];
  const row = fold(".line", summary, async () => {
    const [steps, standing, [first]] = await Promise.all([
      get(`/runs/${run.id}/steps`, { order: "asc", limit: 1000 }),
      get(`/runs/${run.id}/standing`),
      get(`/runs/${run.id}/messages`, { limit: 1 }),
    ]);
    const link = standing.workflow_url && h("a", { href: standing.workflow_url, target: "_blank", rel: "noreferrer" }, "Open in Temporal");
    return [
      first?.content && h(".quote", {}, textIn(first.content).slice(0, 300)),
      standing.waits_for && h("p.waits", {}, `Waiting for ${standing.waits_for}`),
      run.metadata.error && h("p.over", {}, run.metadata.error.message),
      steps.map((step, index) => stepRow(agent, step, index)),
      h(".row.wrap", {}, h("span.muted.grow", {}, run.id), link),
    ];
  });
  if (!run.completed_at) Object.assign(row, { open: true }).classList.add("auto");
  return row;
}

export async function runs(agent) {
  const rows = await paged("/runs/", { agent_id: agent.id }, (run) => runRow(agent, run));
  return rows.length ? h(".card.lines", {}, rows) : empty("No runs yet.");
}

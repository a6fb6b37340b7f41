// One step of a run: its figures, the prompt that it sent, and forking there.
import { get, post } from "./api.js";
import { Loaded, QUIET_SECONDS } from "./hooks.js";
import { badge, counted, dollars, field, fold, form, h, muted, number, Opener, when } from "./ui.js";

const TONES = { completed: "good", success: "good", failed: "bad", cancelled: "plain" };

export const status = (name, label = name) => badge(label.replaceAll("_", " "), TONES[name] ?? "warn");
export const duration = (milliseconds) => (milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`);

export function textIn(value) {
  if (Array.isArray(value)) return value.map(textIn).join("\n");
  return typeof value === "string" ? value : (value?.text ?? JSON.stringify(value, null, 2));
}

// A request in any dialect, as a list that a person can read.
function readable(request) {
  const entry = (role, text) => h(".entry", {}, h("header", {}, badge(role)), h("pre", {}, text));
  const item = ({ role, type, content, ...rest }) =>
    entry(role ?? type, [content && textIn(content), Object.keys(rest).length && JSON.stringify(rest, null, 2)].filter(Boolean).join("\n"));
  const system = request.system ?? request.instructions;
  return [system && entry("system", textIn(system)), (request.messages ?? request.input).map(item)];
}

// `findStep` gives the step, or nothing if there was none.
export function promptButton(findStep) {
  const load = async () => {
    const step = await findStep();
    return step ? { step, ...(await get(`/steps/${step.id}/trace`)) } : null;
  };
  const draw = (found) => {
    if (!found) return muted("This run sent no prompt.");
    const fidelity = found.exact ? badge("exact", "good") : badge("differs: something in it was erased", "warn");
    return [
      h(".row", {}, fidelity, muted(`${found.step.model_handle} · ${when(found.step.created_at)}`)),
      fold(".event.raw", "The whole request, as JSON", () => h("pre", {}, JSON.stringify(found.request_json, null, 2))),
      readable(found.request_json),
    ];
  };
  return h(Opener, { label: "Prompt", title: "The prompt that was sent", large: true, body: () => h(Loaded, { load, draw, about: "prompt" }) });
}

function forkButton(agent, step) {
  const fork = (close) => async ({ model, system, run }) => {
    const changed = { model: model === step.model_handle ? null : model, system: system || null };
    const { id } = await post(`/steps/${step.id}/fork`, { ...changed, run: Boolean(run) });
    close();
    location.hash = `#/${id}`;
  };
  const body = (close) =>
    form(
      ".stack",
      fork(close),
      muted(`A new agent with the blocks, facts and window that ${agent.name} had then.`),
      field("Model", h("input", { name: "model", defaultValue: step.model_handle, required: true })),
      field("Other instructions", h("textarea", { name: "system", rows: 4, placeholder: "Leave empty to keep those of that time" })),
      h("label.row", {}, h("input", { type: "checkbox", name: "run" }), "Take the step again now. Its tools really run, with no secrets."),
      h("button.primary", {}, "Fork"),
    );
  return h(Opener, { label: "Fork", title: "Fork at this step", body });
}

const verdictRow = ({ check, on, verdict, reason }) => h("div", {}, badge(`${check} on ${on}: ${verdict}`, verdict === "pass" ? "good" : "bad"), " ", muted(reason));
const callBadge = ({ tool, outcome }) => badge(`${tool}: ${outcome ?? "running"}`.replace("set_aside", "set aside"), { success: "good", error: "bad" }[outcome] ?? "warn");

function callsAndChecks({ calls, verdicts }) {
  const inner = (call) => h("div", {}, callBadge(call), " ", h("code", {}, call.arguments));
  const script = ({ tool, calls: own }) => own.length > 0 && fold(".event", `${tool} made ${counted(own.length, "call")}`, () => own.map(inner));
  return [h(".row.wrap", {}, calls.map(callBadge)), calls.map(script), verdicts.map(verdictRow), !calls.length && !verdicts.length && muted("None.")];
}

// Only the latest step is followed, since the others have ended.
export function stepRow(agent, step, { isRecent, isLatest }) {
  const details = () => h(Loaded, { load: () => get(`/steps/${step.id}`), about: [step.id, isLatest], seconds: isLatest ? QUIET_SECONDS : 0, draw: callsAndChecks });
  const cached = step.prompt_tokens && Math.round((100 * step.cached_input_tokens) / step.prompt_tokens);
  const figures = [
    step.completed_at && duration(Date.parse(step.completed_at) - Date.parse(step.created_at)),
    `${number(step.prompt_tokens)} in`,
    `${cached}% cached`,
    `${number(step.completion_tokens)} out`,
    dollars(step.cost),
  ];
  return h(
    ".step",
    { key: step.id },
    h(
      ".row",
      {},
      h("strong", {}, step.kind === "summary" ? "Summary" : `Step ${step.number + 1}`),
      step.status !== "success" && status(step.status),
      h(".grow"),
      promptButton(() => step),
      step.kind === "reply" && forkButton(agent, step),
    ),
    muted(figures.filter(Boolean).join(" · ")),
    step.error_data && h("p.over", {}, step.error_data.message),
    fold(".event", "Calls and checks", details, { startsOpen: isRecent }),
  );
}

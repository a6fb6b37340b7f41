// An agent's instructions, model and tools, and deleting it.
import { ModelField } from "./agents.js";
import { get, send } from "./api.js";
import { auditOf } from "./audit.js";
import { shown, useDraft, useList } from "./hooks.js";
import { limits } from "./limits.js";
import { bound, button, counted, field, form, h, muted } from "./ui.js";

const TEXTS = ["name", "model", "system"];

async function whatGoesWith(agent) {
  if (agent.agent_type === "sleeptime_agent") return "The agent that it serves keeps its memory, and has no more sleep-time passes.";
  const now = await get(`/agents/${agent.id}/context`).catch(() => null); // An agent that is too broken to count can still be deleted.
  const [messages, passages] = now ? [counted(now.num_recall_memory, "message"), counted(now.num_archival_memory, "passage")] : ["messages", "passages"];
  const own = `Its conversations go, with their ${messages} in recall, and so do its facts and schedules.`;
  return `${own} Of its ${counted(agent.blocks.length, "block")} and ${passages}, those go that were made for it and are not shared.`;
}

export function Settings({ agent }) {
  const route = `/agents/${agent.id}`;
  // Only what was changed is kept and sent, so a save undoes nobody's change to another field.
  const [draft, setDraft] = useDraft(`settings of ${agent.id}`, {});
  const known = useList((limit, last) => get("/tools/", { limit, after: last?.id }), "tools", { size: 200, seconds: 0 });
  const type = (name) => (value) => {
    const from = { ...draft.from, [name]: name in draft ? draft.from[name] : agent[name] };
    setDraft({ ...draft, from, [name]: value === agent[name] ? undefined : value });
  };
  const text = (name) => bound(draft[name] ?? agent[name], type(name));
  const attached = new Set(agent.tools.map(({ name }) => name));
  const wishes = Object.entries(draft.tools ?? {}).filter(([name, isWanted]) => isWanted !== attached.has(name));
  const named = (wanted) => wishes.filter(([, isWanted]) => isWanted === wanted).map(([name]) => name);
  const changed = TEXTS.filter((name) => name in draft && draft[name] !== agent[name]);
  const isChanged = changed.length + wishes.length > 0;
  const save = async () => {
    if (!isChanged) return;
    const stored = await get(route); // The page may be behind, since a change of settings has no event.
    const clashes = changed.filter((name) => draft.from[name] !== stored[name]);
    if (clashes.length && !confirm(`Someone has changed its ${clashes.join(" and ").replace("system", "instructions")} since you began. Overwrite that?`)) return;
    const texts = Object.fromEntries(changed.map((name) => [name, draft[name]]));
    await send("PATCH", route, { ...texts, add_tools: named(true), remove_tools: named(false), if_version: stored.version });
    setDraft((now) => (JSON.stringify(now) === JSON.stringify(draft) ? null : { ...now, from: { ...now.from, ...texts } }));
  };
  const remove = async () => {
    if (!confirm(`Delete ${agent.name}? ${await whatGoesWith(agent)} This cannot be undone.`)) return;
    await send("DELETE", route);
    location.hash = "#/";
  };
  const box = ({ name, description }) => {
    const onChange = ({ target }) => setDraft({ ...draft, tools: { ...draft.tools, [name]: target.checked } });
    const input = h("input", { type: "checkbox", checked: draft.tools?.[name] ?? attached.has(name), onChange });
    return h("label.row", { key: name, title: description }, input, h("code", {}, name));
  };
  const boxes = ({ items, more }) => {
    const all = new Map([...agent.tools, ...items].map((tool) => [tool.name, tool]));
    return [h(".tools", {}, [...all.values()].sort((a, b) => a.name.localeCompare(b.name)).map(box)), more];
  };
  const change = (fields) => send("PATCH", route, { ...fields, if_version: agent.version });
  const overridden = (name) => button(`${name} ✕`, () => confirm(`Drop its own ${name}, and follow the template again?`) && change({ drop_overrides: [name] }));
  return [
    form(
      ".card",
      save,
      agent.template && muted(`It is on version ${agent.template_version} of the template ${agent.template}. What you change here no longer follows that.`),
      agent.overrides?.length > 0 && h(".row.wrap", {}, muted("Overridden"), agent.overrides.map(overridden)),
      field("Name", h("input", { required: true, pattern: ".*\\S.*", title: "A name cannot be blank.", ...text("name") })),
      h(ModelField, text("model")),
      field("Instructions", h("textarea", text("system"))),
      h("strong", {}, "Tools"),
      shown(known, boxes),
      h(".row", {}, h("button.primary", { "aria-disabled": !isChanged }, "Save"), isChanged && button("Discard", () => setDraft(null))),
    ),
    h(".card", {}, limits(agent.name, agent, change), auditOf(agent.id)),
    h(".row", {}, button("Delete this agent", remove, "danger")),
  ];
}

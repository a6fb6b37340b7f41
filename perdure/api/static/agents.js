// The side bar: the list of agents, and making or importing one.
import { get, post, storedKey, upload } from "./api.js";
import { shown, useList, useLive, useState } from "./hooks.js";
import { signOut } from "./sign-in.js";
import { badge, bound, button, Dialog, empty, field, form, h, muted, Opener, picker, skip } from "./ui.js";

const MEMORY_TOOLS = ["archival_memory_insert", "archival_memory_search", "fact_assert", "fact_retract", "fact_search"];
const MOST_COUNTED = 100;

export function ModelField({ suggests, ...input }) {
  const models = useLive(() => get("/models/"), "models", { seconds: 0 }).data ?? [];
  const first = suggests && { defaultValue: models[0]?.handle };
  return [
    field("Model", h("input", { name: "model", list: "models", required: true, placeholder: "provider/model", ...first, ...input })),
    h("datalist", { id: "models" }, models.map((model) => h("option", { value: model.handle }))),
  ];
}

function newAgent(close) {
  const create = async ({ name, model, persona, human, more }) => {
    const memory_blocks = Object.entries({ persona, human }).map(([label, value]) => ({ label, value }));
    const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
    const agent = await post("/agents/", { name: name.trim() || null, model, memory_blocks, timezone, tools: more ? MEMORY_TOOLS : [] });
    close();
    location.hash = `#/${agent.id}`;
  };
  return form(
    ".stack",
    create,
    field("Name", h("input", { name: "name" })),
    h(ModelField, { suggests: true }),
    field("Who it is", h("textarea", { name: "persona", rows: 3 })),
    field("What it knows about you", h("textarea", { name: "human", rows: 3 })),
    h("label.row", {}, h("input", { type: "checkbox", name: "more", defaultChecked: true }), "Facts and archival memory"),
    h("button.primary", {}, "Create"),
  );
}

function Import() {
  const [notes, setNotes] = useState([]);
  const load = async ([file]) => {
    const imported = await upload("/agents/import", file, { append_copy_suffix: false, override_existing_tools: false });
    location.hash = `#/${imported.agent_ids[0]}`;
    setNotes(imported.notes);
  };
  const changes = h("ul", {}, notes.map((note) => h("li", {}, note)));
  return [
    picker("Import", load, { accept: ".af,.json" }),
    notes.length > 0 && h(Dialog, { title: "Imported, with changes", onClose: () => setNotes([]) }, changes),
  ];
}

async function matching(text, limit, last) {
  if (!/^(agent-[0-9a-f-]{36}|key:.+)$/.test(text)) return get("/agents/", { query_text: text, limit, after: last?.id });
  try {
    return [await get(`/agents/${encodeURIComponent(text)}`)];
  } catch (error) {
    if (error.status >= 400 && error.status < 500) return [];
    throw error;
  }
}

export function AgentList({ place }) {
  const [text, setText] = useState("");
  const agents = useList((limit, last) => matching(text.trim(), limit, last), text.trim(), { isCostly: true });
  const waiting = useLive(() => get("/approvals/", { limit: MOST_COUNTED }), "approvals").data?.length;
  const { data: key } = useLive(() => get("/keys/current"), "key", { seconds: 0 });
  const link = (to, ...children) => h("a", { key: to, href: `#/${to}`, "aria-current": to === place ? "page" : null }, children);
  const rows = ({ items, more }) => [
    items.map((agent) => link(agent.id, h("strong", {}, agent.name), muted(agent.model))),
    more,
    !items.length && empty(text ? "No agent has that name, id or key." : "No agents yet."),
  ];
  return h(
    "nav.side",
    { "aria-label": "Agents" },
    skip("Skip to the page", "main"),
    h("a.brand", { href: "#/" }, h("img", { src: "/inspector/icon.svg", alt: "" }), "Perdure"),
    h(
      ".places",
      {},
      link("overview", "Overview"),
      link("approvals", "Approvals", waiting > 0 && badge(waiting < MOST_COUNTED ? waiting : `${MOST_COUNTED - 1}+`, "warn")),
      link("audit", "Audit log"),
    ),
    h(".row", {}, h(Opener, { label: "New agent", title: "New agent", kind: "primary", body: newAgent }), h(Import)),
    h("input", { type: "search", placeholder: "Name, id or key:…", "aria-label": "Search agents", ...bound(text, setText) }),
    h(".list", {}, shown(agents, rows)),
    key && storedKey() && h("footer.row", {}, h("span.grow.tenant", {}, key.tenant, key.access === "read" && " (read only)"), button("Sign out", signOut)),
  );
}

import { get, paged, post } from "./api.js";
import { button, dialog, empty, field, fill, form, h, muted, oneAtATime } from "./dom.js";

const MEMORY_TOOLS = ["archival_memory_insert", "archival_memory_search", "fact_assert", "fact_retract", "fact_search"];

async function createAgent() {
  const models = await get("/models/");
  const create = async ({ name, model, persona, human, more }) => {
    const memory_blocks = Object.entries({ persona, human }).map(([label, value]) => ({ label, value }));
    const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
    const agent = await post("/agents/", { name: name || null, model, memory_blocks, timezone, tools: more ? MEMORY_TOOLS : [] });
    box.close();
    location.hash = `#/${agent.id}`;
  };
  const box = dialog(
    "New agent",
    form(
      ".stack",
      oneAtATime(create),
      field("Name", h("input", { name: "name" })),
      field("Model", h("input", { name: "model", list: "models", required: true, value: models[0]?.handle, placeholder: "provider/model" })),
      h("datalist", { id: "models" }, models.map((model) => h("option", { value: model.handle }))),
      field("Who it is", h("textarea", { name: "persona", rows: 3 })),
      field("What it knows about you", h("textarea", { name: "human", rows: 3 })),
      h("label.row", {}, h("input", { type: "checkbox", name: "more", checked: true }), "Facts and archival memory"),
      h("button.primary", {}, "Create"),
    ),
  );
}

async function importAgent({ target }) {
  const body = new FormData();
  body.set("file", target.files[0]);
  body.set("append_copy_suffix", false);
  body.set("override_existing_tools", false);
  target.value = "";
  const { agent_ids, notes } = await post("/agents/import", body);
  location.hash = `#/${agent_ids[0]}`;
  if (notes.length) dialog("Imported, with changes", h("ul", {}, notes.map((note) => h("li", {}, note))));
}

export function agentList(root) {
  let selected;
  const list = h(".list");
  const row = (agent) =>
    h("a", { href: `#/${agent.id}`, "aria-current": agent.id === selected && "page" }, h("strong", {}, agent.name), muted(agent.model));
  const draw = async () => {
    const text = query.value;
    const rows = await paged("/agents/", { query_text: text }, row);
    if (text === query.value) fill(list, rows.length ? rows : empty(text ? "No agent has that in its name." : "No agents yet."));
  };
  const query = h("input", { type: "search", placeholder: "Search agents", "aria-label": "Search agents", oninput: draw });
  const picker = h("input", { type: "file", accept: ".af,.json", hidden: true, onchange: importAgent });
  fill(
    root,
    h("a.brand", { href: "#/" }, h("img", { src: "/inspector/icon.svg", alt: "" }), "Perdure"),
    h(".row", {}, button("New agent", createAgent, "primary"), button("Import", () => picker.click()), picker),
    query,
    list,
  );
  return (id) => {
    selected = id;
    return draw();
  };
}

// Recall and archival memory, ranked as the agent gets them.
import { get, post } from "./api.js";
import { shown, useDraft, useList } from "./hooks.js";
import { badge, empty, form, h, muted, when } from "./ui.js";

const hit = ({ timezone }, labels, time, text) =>
  h(".card", {}, h("header", {}, h(".row.wrap.grow", {}, labels), muted(`${when(time, timezone)}, ${timezone}`)), h(".text", {}, text));

const SOURCES = {
  Recall: async (agent, query, limit, offset) =>
    (await post("/messages/search", { agent_id: agent.id, query, limit, offset })).map((each) =>
      hit(agent, badge(each.name ?? each.message_type.replace("_message", "")), each.created_at, each.excerpt ?? each.content),
    ),
  "Archival memory": async (agent, query, top_k, offset) =>
    (await get(`/agents/${agent.id}/archival-memory/search`, { query, top_k, offset })).results.map((each) =>
      hit(agent, each.tags.map((tag) => badge(tag)), each.timestamp, each.content),
    ),
};

export function Search({ agent }) {
  const [asked, ask] = useDraft(`search of ${agent.id}`, { source: "Recall", query: "" });
  const found = useList((limit, _, count) => SOURCES[asked.source](agent, asked.query, limit, count), asked, { size: 20, seconds: 0 });
  const input = { name: "query", type: "search", placeholder: "Search as the agent would", "aria-label": "Search memory" };
  const select = { name: "source", "aria-label": "Where", value: asked.source, onChange: ({ target }) => target.form.requestSubmit() };
  return [
    form(
      ".row",
      (fields) => ask({ ...fields, at: Date.now() }),
      h("input", { ...input, defaultValue: asked.query }),
      h("select", select, Object.keys(SOURCES).map((name) => h("option", { value: name }, name))),
    ),
    shown(found, ({ items, more }) => (items.length ? [items, more] : empty("Nothing was found."))),
  ];
}

import { get, post } from "./api.js";
import { badge, empty, fill, form, h, muted, when } from "./dom.js";

const hit = (labels, time, text) => h(".card", {}, h("header", {}, h(".row.wrap.grow", {}, labels), muted(when(time))), h(".text", {}, text));

const SOURCES = {
  Recall: async (agent, query) =>
    (await post("/messages/search", { agent_id: agent.id, query, limit: 20 })).map((each) =>
      hit(badge(each.name ?? each.message_type.replace("_message", "")), each.created_at, each.content),
    ),
  "Archival memory": async (agent, query) =>
    (await get(`/agents/${agent.id}/archival-memory/search`, { query, top_k: 20 })).results.map((each) =>
      hit(each.tags.map((tag) => badge(tag)), each.timestamp, each.content),
    ),
};

export async function search(agent) {
  const results = h(".stack");
  const run = async ({ source, query }) => {
    const found = await SOURCES[source](agent, query);
    fill(results, found.length ? found : empty("Nothing was found."));
  };
  const options = Object.keys(SOURCES).map((name) => h("option", {}, name));
  const source = h("select", { name: "source", "aria-label": "Where", onchange: () => source.form.requestSubmit() }, options);
  const query = h("input", { name: "query", type: "search", placeholder: "Search as the agent would", "aria-label": "Search memory" });
  await run({ source: "Recall", query: "" });
  return [form(".row", run, query, source), results];
}

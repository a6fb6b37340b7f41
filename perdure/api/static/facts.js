import { get } from "./api.js";
import { day, empty, h, muted, when } from "./dom.js";

const LIMIT = 1000;
const NARROWEST = 1.5; // Per cent, so that a fact of a moment can still be seen.

const topicOf = ({ subject, predicate }) => `${subject.toLowerCase()}\n${predicate.toLowerCase().replace(/[ _-]/g, "")}`;

export async function facts(agent) {
  const all = await get(`/agents/${agent.id}/facts`, { history: true, order: "desc", limit: LIMIT });
  if (!all.length) return empty("No facts yet. An agent with the tool fact_assert records them.");
  const now = Date.now();
  const starts = all.map((fact) => Date.parse(fact.valid_from));
  const [first, latest] = [Math.min(...starts), Math.max(now, ...starts)];
  const last = latest + (latest - first) / 12 + 1;
  const at = (time) => (100 * (time - first)) / (last - first);

  const row = (fact) => {
    const [from, to] = [Date.parse(fact.valid_from), fact.valid_to ? Date.parse(fact.valid_to) : last];
    const state = from > now ? "future" : to > now ? "holds" : "closed";
    const style = { left: `${at(from)}%`, width: `${Math.max(at(to) - at(from), NARROWEST)}%` };
    const dates = fact.valid_to ? `${day(from)} – ${day(to)}` : `from ${day(from)}`;
    return h(
      `.fact.${state}`,
      { title: `Learned ${when(fact.learned_at)}` },
      h(".row", {}, h("span.object.grow", {}, fact.object), muted(dates)),
      h(".track", {}, h("div", { style })),
    );
  };
  const topic = (own) =>
    h(".card", {}, h("header", {}, h("strong", {}, own.at(-1).subject), muted(own.at(-1).predicate)), own.toSorted((a, b) => Date.parse(a.valid_from) - Date.parse(b.valid_from)).map(row));
  return [
    h(".axis", {}, muted(day(first)), muted(latest > now ? day(latest) : "today")),
    [...Map.groupBy(all, topicOf).values()].map(topic),
    all.length === LIMIT && empty(`These are the latest ${LIMIT} that were learned.`),
  ];
}

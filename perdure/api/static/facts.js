// A timeline of each subject and predicate, in the agent's time zone.
import { get } from "./api.js";
import { shown, useLive, useState } from "./hooks.js";
import { bound, empty, field, h, muted, when } from "./ui.js";

const LIMIT = 1000;
const NARROWEST = 1.5; // Per cent, so that a fact of a moment can still be seen.

const topicOf = ({ subject, predicate }) => `${subject.toLowerCase()}\n${predicate.toLowerCase().replace(/[ _-]/g, "")}`;
const startOf = (fact) => Date.parse(fact.valid_from);

// With `isAsOf`, they are those that held at one time.
function timelines(all, zone, isAsOf) {
  const now = Date.now();
  const [first, latest] = [Math.min(...all.map(startOf)), Math.max(now, ...all.map(startOf))];
  const last = latest + (latest - first) / 12 + 1;
  const at = (time) => (100 * (time - first)) / (last - first);
  const row = (fact) => {
    const [from, to] = [startOf(fact), fact.valid_to ? Date.parse(fact.valid_to) : last];
    const state = isAsOf ? "holds" : from > now ? "future" : to > now ? "holds" : "closed";
    const style = { left: `${at(from)}%`, width: `${Math.max(at(to) - at(from), NARROWEST)}%` };
    const dates = fact.valid_to ? `${when(from, zone)} – ${when(to, zone)}` : `from ${when(from, zone)}`;
    return h(
      `.fact.${state}`,
      { title: `Learned ${when(fact.learned_at, zone)}` },
      h(".row.wrap", {}, h("span.object.grow", {}, fact.object), muted(dates)),
      h(".track", {}, h("div", { style })),
    );
  };
  const topic = (own) => {
    const header = h("header", {}, h("strong", {}, own.at(-1).subject), muted(own.at(-1).predicate));
    return h(".card", {}, header, own.toSorted((a, b) => startOf(a) - startOf(b)).map(row));
  };
  return [
    h(".axis", {}, muted(when(first, zone)), muted(latest > now ? when(latest, zone) : "now")),
    [...Map.groupBy(all, topicOf).values()].map(topic),
    all.length === LIMIT && empty(`These are the latest ${LIMIT} that were learned.`),
  ];
}

export function Facts({ agent }) {
  const [[day, setDay], [time, setTime]] = [useState(""), useState("")];
  const as_of = day && `${day}T${time || "23:59:59.999999"}`;
  const facts = useLive(() => get(`/agents/${agent.id}/facts`, { as_of, history: !as_of, order: "desc", limit: LIMIT }), as_of);
  const none = as_of ? "No fact held then." : "No facts yet. An agent with the tool fact_assert records them.";
  return [
    h(
      ".row.wrap",
      {},
      field(`As of, in ${agent.timezone}`, h("input", { type: "date", ...bound(day, setDay) })),
      field("Time, or else the day's end", h("input", { type: "time", ...bound(time, setTime) })),
    ),
    shown(facts, (all) => (all.length ? timelines(all, agent.timezone, Boolean(as_of)) : empty(none))),
  ];
}

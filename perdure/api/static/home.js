// The whole fleet: runs, failures and cost by day, the latest failures, and templates.
import { get } from "./api.js";
import { AgentLink } from "./approvals.js";
import { ending } from "./chat.js";
import { shown, useLive, usePaged } from "./hooks.js";
import { promptButton } from "./steps.js";
import { Templates } from "./templates.js";
import { dollars, empty, h, muted, number, when } from "./ui.js";

const [DAYS, DAY_MILLISECONDS] = [30, 86_400_000];

const lastDays = () => Array.from({ length: DAYS }, (_, n) => new Date(Date.now() - (DAYS - 1 - n) * DAY_MILLISECONDS).toISOString().slice(0, 10));

// `values` has one for each day. `unpriced` has, for each, the models whose cost that value leaves out.
function chart(title, tone, values, written, unpriced = values.map(() => [])) {
  const [days, most] = [lastDays(), Math.max(...values)];
  const total = values.reduce((sum, value) => sum + value, 0);
  const allUnpriced = [...new Set(unpriced.flat())].sort();
  const figure = (value, models) => (models.length ? (value ? `at least ${written(value)}` : written(null)) : written(value));
  const column = (value, index) => {
    const models = unpriced[index];
    const height = models.length && !value ? 100 : most && (100 * value) / most;
    return h("div", { title: `${days[index]}: ${figure(value, models)}` }, h("div", { class: models.length > 0 && "unknown", style: { height: `${height}%` } }));
  };
  return h(
    `.card.chart.${tone}`,
    {},
    h("header", {}, h("span.grow", {}, title), h("strong", {}, figure(total, allUnpriced))),
    h(".columns", { role: "img", "aria-label": `${title} by day` }, values.map(column)),
    h(".axis", {}, muted(days[0]), muted("today")),
    allUnpriced.length > 0 && muted(`Hatched: no price for ${allUnpriced.join(", ")}`),
  );
}

function charts(rows) {
  const byDay = new Map(rows.map((row) => [row.group, row]));
  const series = (name, otherwise = 0) => lastDays().map((day) => byDay.get(day)?.[name] ?? otherwise);
  return h(
    ".charts",
    {},
    chart("Runs", "good", series("runs"), number),
    chart("Failed runs", "bad", series("failed_runs"), number),
    chart("Cost", "warn", series("known_cost"), dollars, series("unpriced_models", [])),
  );
}

const failure = (run) =>
  h(
    ".row.line.failure",
    { key: run.id },
    h(".grow", {}, h(AgentLink, { id: run.agent_id, view: "runs" }), muted(` · ${when(run.created_at)}`), h("p.over", {}, run.metadata.error?.message ?? ending(run))),
    promptButton(async () => (await get(`/runs/${run.id}/steps`, { limit: 1 }))[0]),
  );

export function Home() {
  const usage = useLive(() => get("/usage", { since: lastDays()[0], group_by: "day" }), "usage", { seconds: 60 });
  const failed = usePaged("/runs/", { statuses: "failed" }, { size: 10, seconds: 15 });
  return [
    h("h2", {}, `The last ${DAYS} days`, muted(" in UTC")),
    shown(usage, charts),
    h("h2", {}, "Latest failures"),
    shown(failed, ({ items, more }) => h(".card.lines", {}, items.length ? [items.map(failure), more] : empty("No run has failed."))),
    h("h2", {}, "Templates"),
    h(Templates),
  ];
}

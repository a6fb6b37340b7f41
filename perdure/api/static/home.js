// The whole fleet: what needs a person, templates, and runs, failures and cost by day.
import { get } from "./api.js";
import { Attention } from "./attention.js";
import { shown, useLive } from "./hooks.js";
import { Templates } from "./templates.js";
import { dollars, fold, h, muted, number, table } from "./ui.js";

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
    fold(".history", "Figures", () => table(title, ["Day", title], days.map((day, index) => [day, figure(values[index], unpriced[index])]).reverse())),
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

export function Home() {
  const usage = useLive(() => get("/usage", { since: lastDays()[0], group_by: "day" }), "usage", { seconds: 60, isCostly: true });
  return [h("h2", {}, "Needs a person"), h(Attention), h("h2", {}, `The last ${DAYS} days`, muted(" in UTC")), shown(usage, charts), h("h2", {}, "Templates"), h(Templates)];
}

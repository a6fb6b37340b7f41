// Messages that an agent is to get later.
import { get, post, send } from "./api.js";
import { shown, useList } from "./hooks.js";
import { textIn } from "./steps.js";
import { badge, button, empty, field, form, h, muted, Opener, when } from "./ui.js";

function newSchedule(agent, close) {
  const create = async ({ text, at, cron }) => {
    if (Boolean(at) === Boolean(cron)) throw new Error("Give either a time or a cron expression.");
    const schedule = cron ? { type: "recurring", cron_expression: cron } : { scheduled_at: new Date(at).getTime() };
    await post(`/agents/${agent.id}/schedule`, { messages: [{ role: "user", content: text }], schedule });
    close();
  };
  return form(
    ".stack",
    create,
    field("What it is told", h("textarea", { name: "text", required: true })),
    field("Once, at your own time", h("input", { name: "at", type: "datetime-local" })),
    field(`Or by cron, in ${agent.timezone}`, h("input", { name: "cron", placeholder: "0 9 * * 1" })),
    h("button.primary", {}, "Schedule"),
  );
}

export function Schedules({ agent }) {
  const own = `/agents/${agent.id}/schedule`;
  const schedules = useList(async (limit, last) => (await get(own, { limit, after: last?.id })).scheduled_messages, agent.id);
  const remove = (id, { cron_expression }) =>
    confirm(`Delete this one schedule? ${agent.name} will not get its message${cron_expression ? " again" : ""}.`) && send("DELETE", `${own}/${id}`);
  const card = ({ id, schedule, message, next_scheduled_time, by_agent }) =>
    h(
      ".card.schedule",
      { key: id },
      h(
        "header",
        {},
        badge(schedule.cron_expression ?? (by_agent ? "its own wake-up" : "once")),
        h("span.grow", {}, muted(`Next: ${when(next_scheduled_time, agent.timezone)}, ${agent.timezone}`)),
        button("Delete", () => remove(id, schedule), "danger"),
      ),
      message.messages.map(({ content }) => h(".text", {}, textIn(content))),
    );
  return [
    h(".row", {}, h(Opener, { label: "New schedule", title: "New schedule", body: (close) => newSchedule(agent, close) })),
    shown(schedules, ({ items, more }) => (items.length ? [items.map(card), more] : empty("Nothing is scheduled."))),
  ];
}

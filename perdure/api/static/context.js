import { get } from "./api.js";
import { badge, empty, fold, h, muted, number } from "./dom.js";

const text = (content) => h("pre", {}, content);
const tool = ({ function: each }) => fold(".event", h("code", {}, each.name), () => text(JSON.stringify(each, null, 2)));
const message = (each) => h(".entry", {}, h("header", {}, badge(each.role), muted(`${number(each.num_tokens)} tokens`)), text(each.content));

export async function context(agent) {
  const now = await get(`/agents/${agent.id}/context`);
  const sections = [
    ["Tools", now.num_tokens_functions_definitions, () => now.functions_definitions.map(tool)],
    ["Instructions", now.num_tokens_system, () => text(now.system_prompt)],
    ["Blocks", now.num_tokens_core_memory, () => text(now.core_memory)],
    ["Facts", now.num_tokens_facts, () => text(now.facts)],
    ["Files", now.num_tokens_files, () => text(now.files)],
    ["Out of view", now.num_tokens_external_memory_summary, () => text(now.external_memory_summary)],
    ["Summary", now.num_tokens_summary_memory, () => text(now.summary_memory)],
    ["Messages", now.num_tokens_messages, () => now.messages.map(message)],
    ...(now.skills ? [["Skills", now.num_tokens_skills, () => text(now.skills)]] : []),
  ].map(([name, tokens, content], index) => ({ name, tokens, content, hue: `hue-${index}` }));
  const [used, size] = [now.context_window_size_current, now.context_window_size_max];
  const share = (tokens) => `${Math.round((100 * tokens) / used)}%`;
  const present = sections.filter(({ tokens }) => tokens);
  const rows = present.map(({ name, tokens, content, hue }) =>
    fold(".line", [h(`span.dot.${hue}`), h("strong.grow", {}, name), h("span.figure", {}, number(tokens)), h("span.figure.muted", {}, share(tokens))], content),
  );
  const segment = ({ name, tokens, hue }, index) =>
    h(`.${hue}`, { style: { flexGrow: tokens }, title: `${name}: ${number(tokens)} tokens`, onclick: () => (rows[index].open = !rows[index].open) });
  const stat = (value, label) => h(".stat", {}, h("strong", {}, number(value)), muted(label));
  return [
    h("h2", {}, number(used), muted(` of ${number(size)} tokens`)),
    h(".meter", { title: `${Math.round((100 * used) / size)}% of the window` }, h("div", { style: { width: `${(100 * used) / size}%` } })),
    h(".bar", {}, present.map(segment)),
    h(".card.lines", {}, rows),
    now.edited_blocks.length > 0 && empty(`It sees its latest edits to ${now.edited_blocks.join(", ")} in its tool results.`),
    h(".stats", {}, stat(now.num_messages, "messages in view"), stat(now.num_recall_memory, "in recall"), stat(now.num_archival_memory, "passages")),
  ];
}

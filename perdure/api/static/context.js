// What the model would be sent now, by section.
import { get } from "./api.js";
import { ALL } from "./conversation.js";
import { shown, useLive } from "./hooks.js";
import { badge, empty, fold, h, muted, number, stat } from "./ui.js";

const text = (content) => h("pre", {}, content);
const tool = ({ function: each }) => fold(".event", h("code", {}, each.name), () => text(JSON.stringify(each, null, 2)), { key: each.name });
const message = (each) =>
  h(".entry", {}, h("header", {}, badge(each.role), each.pinned && badge("pinned", "good"), muted(`${number(each.num_tokens)} tokens`)), text(each.content));

function draw(now) {
  const sections = [
    ["Tools", now.num_tokens_functions_definitions, () => now.functions_definitions.map(tool)],
    ["Instructions", now.num_tokens_system, () => text(now.system_prompt)],
    ["Blocks", now.num_tokens_core_memory, () => text(now.core_memory)],
    ["Facts", now.num_tokens_facts, () => text(now.facts)],
    ["Files", now.num_tokens_files, () => text(now.files)],
    ["Skills", now.num_tokens_skills, () => text(now.skills)],
    ["Out of view", now.num_tokens_external_memory_summary, () => text(now.external_memory_summary)],
    ["Summary", now.num_tokens_summary_memory, () => text(now.summary_memory)],
    ["Messages", now.num_tokens_messages, () => now.messages.map(message)],
  ].map(([name, tokens, content], index) => ({ name, tokens, content, hue: `hue-${index}` }));
  const [used, size, present] = [now.context_window_size_current, now.context_window_size_max, sections.filter(({ tokens }) => tokens)];
  const row = ({ name, tokens, content, hue }) => {
    const figures = [h("span.figure", {}, number(tokens)), h("span.figure.muted", {}, `${Math.round((100 * tokens) / used)}%`)];
    return fold(".line", [h(`span.dot.${hue}`), h("strong.grow", {}, name), figures], content, { key: name });
  };
  const segment = ({ name, tokens, hue }) => h(`.${hue}`, { style: { flexGrow: tokens }, title: `${name}: ${number(tokens)} tokens` });
  return [
    h("h2", {}, number(used), muted(` of ${number(size)} tokens`)),
    h(".meter", { title: `${Math.round((100 * used) / size)}% of the window` }, h("div", { style: { width: `${(100 * used) / size}%` } })),
    h(".bar", {}, present.map(segment)),
    h(".card.lines", {}, present.map(row)),
    now.edited_blocks.length > 0 && empty(`It sees its latest edits to ${now.edited_blocks.join(", ")} in its tool results.`),
    h(
      ".stats",
      {},
      stat(number(now.num_messages), "messages in view"),
      stat(number(now.num_recall_memory), "in recall"),
      stat(number(now.num_archival_memory), "passages"),
    ),
  ];
}

export function Context({ agent, conversation }) {
  const conversation_id = conversation === ALL ? null : conversation;
  return shown(useLive(() => get(`/agents/${agent.id}/context`, { conversation_id }), conversation_id), draw);
}

// Draws one message of a conversation.
import { download } from "./api.js";
import { markdown } from "./markdown.js";
import { badge, button, diff, fold, h, pretty, when } from "./ui.js";
import { useMemo } from "./vendor/preact-hooks.js";

// For each tool that edits a block, its arguments for the text that goes and the text that comes.
const EDITS = {
  memory_insert: [null, "new_string"],
  memory_replace: ["old_string", "new_string"],
  memory_rethink: [null, "new_memory"],
  core_memory_append: [null, "content"],
  core_memory_replace: ["old_content", "new_content"],
};

export const keyOf = (message) => `${message.id} ${message.otid} ${message.message_type}`;
export const callsOf = (message) => [message.tool_calls ?? []].flat();

const textOf = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? "[image]").join("\n") : content);
const peek = (text) => h("span.peek", {}, text.slice(0, 200));
const folded = (selector, label, text) => fold(selector, [label, peek(text)], () => h("pre", {}, pretty(text)));
const Reply = ({ text }) => useMemo(() => markdown(text), [text]);

function editIn(call) {
  try {
    const given = JSON.parse(call.arguments);
    const [gone, come] = EDITS[call.name].map((name) => (given[name] ? given[name].split("\n") : []));
    return { label: `${given.label}`, lines: [...gone.map((line) => `-${line}`), ...come.map((line) => `+${line}`)] };
  } catch {
    return null; // It is no edit, or is still being written.
  }
}

function callRow(call) {
  const [name, edit] = [h("code", {}, call.name), editIn(call)];
  if (!edit) return folded(".event", name, call.arguments);
  return fold(".event.edit", [name, peek(edit.label)], () => diff(edit.lines), { key: "edit", startsOpen: edit.lines.length <= 12 });
}

function verdictRow({ approve, approver, actor, reason, edited_arguments }, call) {
  const [word, tone] = approve ? ["Approved", "good"] : approve === false ? ["Denied", "bad"] : ["Answered", "plain"];
  const about = call && [h("code", {}, call.name), peek(edited_arguments ? JSON.stringify(edited_arguments) : call.arguments)];
  const claim = !["api", "inspector", actor].includes(approver) && h("span.muted", {}, `claims to be ${approver}`);
  const by = actor ? ` by ${actor}` : "";
  return h(".row.verdict", {}, badge(`${edited_arguments ? "Edited and approved" : word}${by}`, tone), claim, about, reason && h("q", {}, reason));
}

function body(message, calls) {
  const title = when(message.date);
  switch (message.message_type) {
    case "user_message":
      return h(".bubble.user", { title }, message.name && h("small", {}, message.name), textOf(message.content));
    case "assistant_message":
      return h(".bubble.assistant", { title }, h(Reply, { text: message.content }));
    case "reasoning_message":
      return h(".thought", { title }, message.reasoning);
    case "hidden_reasoning_message":
      return h(".thought", { title }, "It reasoned, and its provider does not show how.");
    case "tool_call_message":
    case "approval_request_message":
      return callsOf(message).map(callRow);
    case "tool_return_message":
      return message.tool_returns.map(({ status, tool_return }) =>
        folded(".event.result", status === "success" ? badge("result", "good") : badge("error", "bad"), tool_return),
      );
    case "approval_response_message":
      return message.approvals.map((verdict) => verdictRow(verdict, calls.get(verdict.tool_call_id)));
    case "summary_message":
      return folded(".event", badge("compacted", "warn"), message.summary);
    case "system_message":
      return folded(".event", badge(message.sender_id ? "from an agent" : "system"), message.content);
  }
}

// `calls` has the conversation's calls by id.
export function Message({ message, calls }) {
  const save = (file) => button(file.name, () => download(file.url.replace(/^\/v1/, ""), file.name));
  return [body(message, calls), message.files && h(".row.wrap.attached", {}, message.files.map(save))];
}

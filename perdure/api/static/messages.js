// Draws one message of a conversation.
import { download, get } from "./api.js";
import { useLive } from "./hooks.js";
import { markdown } from "./markdown.js";
import { badge, button, diff, fold, h, pretty, when } from "./ui.js";
import { useMemo } from "./vendor/preact-hooks.js";

const MAY_EDIT = /memory/; // A tool's name.
const SHORT_DIFF = 12;

export const keyOf = (message) => `${message.id} ${message.otid} ${message.message_type}`;
export const callsOf = (message) => [message.tool_calls ?? []].flat();

// Only an image that came with its message is shown, since the page loads nothing from elsewhere.
function partOf({ text, source }) {
  if (!source) return h("div", {}, text);
  return source.data ? h("img", { src: `data:${source.media_type};base64,${source.data}`, alt: "An attached image" }) : h("div", {}, `[An image at ${source.url}]`);
}

const peek = (text) => h("span.peek", {}, text.slice(0, 200));
const folded = (selector, label, text) => fold(selector, [label, peek(text)], () => h("pre", {}, pretty(text)));
const Reply = ({ text }) => useMemo(() => markdown(text), [text]);

// What a step has really changed. `results` is how many of its calls have ended.
function Edits({ stepId, results }) {
  const edits = useLive(() => get(`/steps/${stepId}/edits`), stepId, { seconds: 0, more: results }).data ?? [];
  return edits.map((edit) => {
    const lines = edit.diff.split("\n").slice(2);
    return fold(".event.edit", [badge("changed", "good"), peek(edit.label)], () => diff(lines), { key: `${edit.block_id} ${edit.version}`, startsOpen: lines.length <= SHORT_DIFF });
  });
}

const callRow = (call) => folded(".event", h("code", {}, call.name), call.arguments);

function resultRows({ tool_returns, step_id }, calls) {
  const row = ({ status, tool_return }) => folded(".event.result", status === "success" ? badge("result", "good") : badge("error", "bad"), tool_return);
  const mayHaveEdited = tool_returns.some(({ tool_call_id }) => MAY_EDIT.test(calls.get(tool_call_id)?.name ?? "memory"));
  return [tool_returns.map(row), mayHaveEdited && step_id && h(Edits, { stepId: step_id, results: tool_returns.length })];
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
      return h(".bubble.user", { title }, message.name && h("small", {}, message.name), Array.isArray(message.content) ? message.content.map(partOf) : message.content);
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
      return resultRows(message, calls);
    case "approval_response_message":
      return message.approvals.map((verdict) => verdictRow(verdict, calls.get(verdict.tool_call_id)));
    case "summary_message":
      return folded(".event", badge("compacted", "warn"), message.summary);
    case "system_message":
      return folded(".event", badge(message.sender_id ? "from an agent" : "system"), message.content);
  }
}

// `calls` has the conversation's calls by id.
export function Message({ message, calls, isForCustomer }) {
  const save = (file) => button(file.name, () => download(file.url.replace(/^\/v1/, ""), file.name));
  const isSeen = isForCustomer && ["user_message", "assistant_message"].includes(message.message_type);
  const mark = isSeen && h("span.muted.seen", { class: message.message_type }, "The customer sees this");
  return [body(message, calls), mark, message.files && h(".row.wrap.attached", {}, message.files.map(save))];
}

// A conversation, with its choice of thread and its composer.
import { get, post, stream } from "./api.js";
import { Approval } from "./approvals.js";
import { ALL, useConversation } from "./conversation.js";
import { useDraft, useLive, useRef, useState } from "./hooks.js";
import { callsOf, keyOf, Message } from "./messages.js";
import { button, empty, form, h, picker, when } from "./ui.js";
import { useLayoutEffect } from "./vendor/preact-hooks.js";

const NEAR_THE_END = 80;
const ENDINGS = {
  max_tokens_exceeded: "The reply was cut off at its limit of tokens.",
  cancelled: "This run was stopped.",
};

export const ending = (run) => (run.metadata.error ? `This run failed. ${run.metadata.error.message}` : ENDINGS[run.stop_reason]);

// Messages, with a note after the last one of each run that did not end well.
function transcript(messages, runs) {
  const calls = new Map(messages.flatMap(callsOf).map((call) => [call.tool_call_id, call]));
  const notes = Map.groupBy(runs.filter(ending).reverse(), (run) => {
    const own = messages.findLast((message) => message.run_id === run.id);
    return own ?? messages.findLast((message) => Date.parse(message.date) <= Date.parse(run.completed_at));
  });
  const note = (run) => h("p.note", { key: run.id, class: run.metadata.error && "over" }, ending(run));
  const notesAfter = (message) => (notes.get(message) ?? []).map(note);
  if (!messages.length) return notesAfter(undefined);
  return messages.flatMap((message) => [h(Message, { key: keyOf(message), message, calls }), ...notesAfter(message)]);
}

function Threads({ agent, conversation, choose, setLeaving }) {
  const further = useLive(() => get("/conversations/", { agent_id: agent.id, limit: 200 }), agent.id, { seconds: 15 }).data ?? [];
  const named = further.map(({ id, summary, created_at }) => [id, summary || `Begun ${when(created_at)}`]);
  const options = new Map([["default", "Main conversation"], ...named, [ALL, "All messages, imported ones too"]]);
  if (!options.has(conversation)) options.set(conversation, conversation);
  const start = async () => {
    setLeaving(true); // What was typed meanwhile would go to the old conversation.
    try {
      choose((await post(`/conversations/?agent_id=${agent.id}`)).id);
    } finally {
      setLeaving(false);
    }
  };
  const select = { "aria-label": "Conversation", value: conversation, onChange: ({ target }) => choose(target.value) };
  const list = [...options].map(([value, label]) => h("option", { key: value, value }, label));
  return h(".row.threads", {}, h("select", select, list), button("New conversation", start));
}

const encoded = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve({ name: file.name, data: reader.result }), onerror: reject });
    reader.readAsDataURL(file);
  });

function Composer({ agent, conversation, onSent, stop, disabled }) {
  // The otid stays with the text, so sending it again after a failure cannot store it twice.
  const [draft, setDraft] = useDraft(`message to ${agent.id} ${conversation}`, { text: "" });
  const [files, setFiles] = useState([]);
  const say = async ({ text }) => {
    if (!text.trim() && !files.length) return;
    const otid = draft.otid ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
    setDraft({ text, otid });
    const message = { role: "user", content: text.trim() ? text : [], otid, files: await Promise.all(files.map(encoded)) };
    const body = { agent_id: agent.id, messages: [message], streaming: true, background: true, stream_tokens: true };
    for await (const { run_id } of stream(`/conversations/${conversation}/messages`, body)) {
      setDraft((now) => (now.text === text ? null : { text: now.text.startsWith(text) ? now.text.slice(text.length) : now.text }));
      setFiles((now) => now.filter((file) => !files.includes(file)));
      return onSent({ run_id, text });
    }
  };
  const onKeyDown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  const input = { name: "text", rows: 1, placeholder: `Message ${agent.name}`, "aria-label": "Message", value: draft.text };
  const chip = (file) => button(`${file.name} ✕`, () => setFiles(files.filter((each) => each !== file)));
  return form(
    ".composer",
    say,
    h(".row.wrap", {}, files.map(chip)),
    h(
      ".row",
      {},
      picker("Attach", (chosen) => setFiles([...files, ...chosen]), { multiple: true }),
      h("textarea", { ...input, disabled, onKeyDown, onInput: ({ target }) => setDraft({ text: target.value }) }),
      stop && button("Stop", stop),
      h("button.primary", {}, "Send"),
    ),
  );
}

export function Chat({ agent, conversation, choose }) {
  const { data, error, pieces, showEarlier } = useConversation(agent, conversation);
  const [isLeaving, setLeaving] = useState(false);
  const { messages = [], runs = [], approvals = [], active, standing, hasEarlier } = data ?? {};
  const [[sent, setSent], log, atEnd] = [useDraft(`sent to ${agent.id} ${conversation}`, []), useRef(), useRef(true)];
  useLayoutEffect(() => {
    if (atEnd.current) log.current.scrollTop = log.current.scrollHeight;
  });
  const onScroll = ({ target }) => (atEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_THE_END);
  const stored = new Set(messages.map(({ id }) => id));
  const taken = new Set([...messages.map(({ run_id }) => run_id), ...runs.filter((run) => run.completed_at).map(({ id }) => id)]);
  const queued = sent.filter(({ run_id }) => !taken.has(run_id));
  if (queued.length < sent.length) setSent(queued);
  const ofOthers = runs.filter((run) => !taken.has(run.id) && run !== active && !queued.some(({ run_id }) => run_id === run.id));
  const onSent = (message) => {
    atEnd.current = true;
    setSent([...queued, message]);
  };
  const stop = active && (() => post(`/agents/${agent.id}/messages/cancel`, { run_ids: [active.id] }));
  const isBlank = data && !runs.length && !queued.length && messages.every(({ message_type }) => message_type === "system_message");
  return h(
    "section.chat",
    {},
    h(Threads, { agent, conversation, choose, setLeaving }),
    h(
      ".log",
      { role: "log", ref: log, onScroll },
      hasEarlier && button("Show earlier", showEarlier),
      transcript([...messages, ...pieces.filter(({ id }) => !stored.has(id))], runs),
      data && queued.map(({ run_id, text }) => h(".bubble.user.queued", { key: run_id }, text)),
      ofOthers.length > 0 && h("p.note", {}, `Runs that wait their turn: ${ofOthers.length}`),
      isBlank && conversation !== ALL && empty("Nothing has been said here. Imported history is under “All messages”."),
      active && h(".working", { role: "status" }, standing.waits_for ? `Waiting for ${standing.waits_for}` : "Working"),
      approvals.map((approval) => h(Approval, { key: approval.id, approval })),
      error && h("p.note.over", {}, `${error.message} Trying again…`),
    ),
    conversation !== ALL && h(Composer, { agent, conversation, onSent, stop, disabled: isLeaving }),
  );
}

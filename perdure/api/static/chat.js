// A conversation, with its choice of thread and its composer.
import { get, post, send, stream } from "./api.js";
import { Approval } from "./approvals.js";
import { ALL, PAGE, useConversation } from "./conversation.js";
import { useDraft, useLive, useRef, useState } from "./hooks.js";
import { callsOf, keyOf, Message } from "./messages.js";
import { textIn } from "./steps.js";
import { button, counted, empty, field, form, h, muted, Opener, picker, when } from "./ui.js";
import { useLayoutEffect } from "./vendor/preact-hooks.js";

const NEAR_THE_END = 80;
const MOST_QUEUED = 10;
const BUSY = [["queue", "Queue for its own turn"], ["steer", "Steer the running turn"]];
const ENDINGS = {
  max_tokens_exceeded: "The reply was cut off at its limit of tokens.",
  cancelled: "This run was stopped.",
};

export const ending = (run) => (run.metadata.error ? `This run failed. ${run.metadata.error.message}` : ENDINGS[run.stop_reason]);

// Messages, with a note after the last one of each run that did not end well.
function transcript(messages, runs) {
  const calls = new Map(messages.flatMap(callsOf).map((call) => [call.tool_call_id, call]));
  const lastOf = new Map(messages.map((message) => [message.run_id, message]));
  const retried = new Set([...runs.values()].map((run) => run.retry_of));
  const ended = [...runs.values()].filter((run) => ending(run) && !run.merged_into).sort((a, b) => a.created_at.localeCompare(b.created_at));
  const notes = Map.groupBy(ended, (run) => lastOf.get(run.id) ?? messages.findLast((message) => Date.parse(message.date) <= Date.parse(run.completed_at)));
  const note = (run) => {
    const hasBegun = lastOf.has(run.id);
    const text = !hasBegun && run.status === "cancelled" ? `A queued message of ${when(run.created_at)} was cancelled.` : ending(run);
    const mayRetry = (hasBegun || run.retry_of) && run.status !== "completed" && !retried.has(run.id);
    return h(".row", { key: run.id }, h("p.note", { class: run.metadata.error && "over" }, text), mayRetry && button("Retry", () => post(`/runs/${run.id}/retry`)));
  };
  const notesAfter = (message) => (notes.get(message) ?? []).map(note);
  const row = (message) => h(Message, { key: keyOf(message), message, calls, isForCustomer: runs.get(message.run_id)?.audience === "customer" });
  return [...notesAfter(undefined), ...messages.flatMap((message) => [row(message), ...notesAfter(message)])];
}

function Queued({ agent, run }) {
  const said = useLive(() => get(`/runs/${run.id}/messages`, { limit: 1 }), run.id, { seconds: 0 }).data?.[0];
  const answer = (close) =>
    form(
      ".stack",
      (reply) => post(`/runs/${run.id}/answer`, reply).then(close),
      field("Your answer", h("textarea", { name: "text", required: true })),
      field("Your name, which the agent is told", h("input", { name: "name", required: true })),
      h("button.primary", {}, "Answer"),
    );
  const cancel = () => confirm("Cancel this one message? Its text is not kept.") && post(`/agents/${agent.id}/messages/cancel`, { run_ids: [run.id] });
  return [
    said?.content && h(".bubble.user.queued", {}, textIn(said.content)),
    h(".row.wrap.of-queued", {}, muted("Queued"), h(Opener, { label: "Answer in its place", title: "Answer in the agent's place", body: answer }), button("Cancel", cancel)),
  ];
}

function Threads({ agent, conversation, choose, setLeaving }) {
  const further = useLive(() => get("/conversations/", { agent_id: agent.id, limit: 200 }), agent.id).data ?? [];
  const named = further.map(({ id, summary, created_at }) => [id, `${summary || "Unnamed"} · ${when(created_at)} · ${id.slice(-4)}`]);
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
  const chosen = further.find(({ id }) => id === conversation);
  const rename = () => {
    const summary = prompt("A name for this conversation", chosen.summary ?? "")?.trim();
    return summary && send("PATCH", `/conversations/${conversation}`, { summary });
  };
  const select = { "aria-label": "Conversation", value: conversation, onChange: ({ target }) => choose(target.value) };
  const list = [...options].map(([value, label]) => h("option", { key: value, value }, label));
  return h(".row.threads", {}, h("select", select, list), chosen && button("Rename", rename), button("New conversation", start));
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
  const say = async ({ text, if_busy }) => {
    if (!text.trim() && !files.length) return;
    const otid = draft.otid ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
    setDraft({ text, otid });
    const message = { role: "user", content: text.trim() ? text : [], otid, files: await Promise.all(files.map(encoded)) };
    const body = { agent_id: agent.id, messages: [message], streaming: true, background: true, stream_tokens: true, if_busy };
    for await (const _ of stream(`/conversations/${conversation}/messages`, body)) {
      setDraft((now) => (now.text === text ? null : { text: now.text.startsWith(text) ? now.text.slice(text.length) : now.text }));
      setFiles((now) => now.filter((file) => !files.includes(file)));
      return onSent();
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
    h(".row.wrap", {}, files.map(chip), stop && h("select", { name: "if_busy", "aria-label": "While it works" }, BUSY.map(([value, label]) => h("option", { value }, label)))),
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

function Conversation({ agent, conversation, isLeaving }) {
  const [part, setPart] = useState({ wanted: PAGE, fromStart: false });
  const { data, error, pieces } = useConversation(agent, conversation, part);
  const { messages = [], runs = new Map(), approvals = [], queued = [], active, standing, hasMore } = data ?? {};
  const [log, place] = [useRef(), useRef({ atEnd: true }).current];
  useLayoutEffect(() => {
    const box = log.current;
    if (place.atEnd) box.scrollTop = box.scrollHeight;
    else if (place.count !== undefined && place.count !== messages.length) {
      box.scrollTop = box.scrollHeight - place.fromEnd; // Earlier ones have come in above what is being read.
      place.count = undefined;
    }
  });
  const onScroll = ({ target }) => (place.atEnd = !part.fromStart && target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_THE_END);
  const showMore = () => {
    if (!part.fromStart) Object.assign(place, { atEnd: false, count: messages.length, fromEnd: log.current.scrollHeight - log.current.scrollTop });
    setPart({ ...part, wanted: part.wanted + PAGE });
  };
  const goTo = (fromStart) => () => {
    Object.assign(place, { atEnd: !fromStart, count: undefined });
    if (fromStart !== part.fromStart) setPart({ wanted: PAGE, fromStart });
  };
  const stored = new Set(messages.map(({ id }) => id));
  const stop = active?.status === "running" && (() => post(`/agents/${agent.id}/messages/cancel`, { run_ids: [active.id] }));
  const isBlank = data && !runs.size && !active && messages.every(({ message_type }) => message_type === "system_message");
  return [
    h(
      ".log",
      { role: "log", tabindex: 0, ref: log, onScroll },
      hasMore && !part.fromStart && h(".row", {}, button("Show earlier", showMore), button("Go to the start", goTo(true))),
      transcript([...messages, ...(part.fromStart ? [] : pieces.filter(({ id }) => !stored.has(id)))], runs),
      data && part.fromStart && h(".row", {}, hasMore && button("Show later", showMore), button("Go to the end", goTo(false))),
      isBlank && conversation !== ALL && empty("Nothing has been said here. Imported history is under “All messages”."),
      active && h(".working", { role: "status" }, standing.waits_for ? `Waiting for ${standing.waits_for}` : "Working"),
      approvals.map((approval) => h(Approval, { key: approval.id, approval })),
      queued.slice(0, MOST_QUEUED).map((run) => h(Queued, { key: run.id, agent, run })),
      queued.length > MOST_QUEUED && h("p.note", {}, `At least ${counted(queued.length - MOST_QUEUED, "more message")} wait.`),
      error && h("p.note.over", {}, `${error.message} Trying again…`),
    ),
    conversation !== ALL && h(Composer, { agent, conversation, onSent: goTo(false), stop, disabled: isLeaving }),
  ];
}

export function Chat({ agent, conversation, choose }) {
  const [isLeaving, setLeaving] = useState(false);
  return h("section.chat", {}, h(Threads, { agent, conversation, choose, setLeaving }), h(Conversation, { key: conversation, agent, conversation, isLeaving }));
}

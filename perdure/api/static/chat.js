import { get, post, stream } from "./api.js";
import { badge, button, fill, fold, form, h, pretty, reported, when } from "./dom.js";

const PAGE = 50;
const POLL_MILLISECONDS = 3000;

const textOf = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? "[image]").join("\n") : content);
const folded = (selector, label, text) =>
  fold(selector, [label, h("span.peek", {}, text.slice(0, 200))], () => h("pre", {}, pretty(text)));

function render(message) {
  const title = when(message.date);
  switch (message.message_type) {
    case "user_message":
      return h(".bubble.user", { title }, message.name && h("small", {}, message.name), textOf(message.content));
    case "assistant_message":
      return h(".bubble.assistant", { title }, message.content);
    case "reasoning_message":
      return h(".thought", { title }, message.reasoning);
    case "tool_call_message":
    case "approval_request_message":
      return [message.tool_calls].flat().map((call) => folded(".event", h("code", {}, call.name), call.arguments));
    case "tool_return_message":
      return message.tool_returns.map(({ status, tool_return }) =>
        folded(".event.result", status === "success" ? badge("result", "good") : badge("error", "bad"), tool_return),
      );
    case "approval_response_message":
      return h(".divider", {}, `${message.approve ? "Approved" : "Denied"} by ${message.approvals[0].approver}`);
    case "summary_message":
      return folded(".event", badge("compacted", "warn"), message.summary);
    case "system_message":
      return folded(".event", badge(message.sender_id ? "from an agent" : "system"), message.content);
  }
}

// A stream sends a message in pieces, which share its id and otid.
function grown(earlier, piece) {
  if (!earlier) return piece;
  if (piece.content) earlier.content += piece.content;
  if (piece.reasoning) earlier.reasoning += piece.reasoning;
  if (piece.tool_call) earlier.tool_calls.arguments += piece.tool_call.arguments;
  return earlier;
}

export function chat(agent, onChange, leaving) {
  const own = `/agents/${agent.id}`;
  const [earlier, stored, live, waiting] = [h(".group"), h(".group"), h(".group"), h(".group")];
  const log = h(".log", { role: "log" }, earlier, stored, live, waiting);
  let [newest, asking, busy] = [];

  const keepingToTheEnd = (change) => {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
    change();
    if (atEnd) log.scrollTop = log.scrollHeight;
  };
  const page = (query) => get(`${own}/messages`, { conversation_id: "default", limit: PAGE, ...query });
  const offerEarlier = (messages) => {
    const load = async () => {
      const older = (await page({ after: messages[0].id })).reverse();
      stored.prepend(...older.flatMap(render).filter(Boolean));
      offerEarlier(older);
    };
    fill(earlier, new Set(messages.map(({ id }) => id)).size === PAGE && button("Show earlier", load));
  };

  async function catchUp({ opening } = {}) {
    const from = newest;
    const [messages, approvals] = await Promise.all([
      from ? page({ after: from, order: "asc", limit: 1000 }) : page({}).then((latest) => latest.reverse()),
      get("/approvals/", { agent_id: agent.id }),
    ]);
    if (from !== newest || busy) return;
    if (!from) offerEarlier(messages);
    newest = messages.at(-1)?.id ?? newest;
    const askingNow = approvals.map(({ id }) => id).join();
    keepingToTheEnd(() => {
      fill(live);
      stored.append(...messages.flatMap(render).filter(Boolean));
      if (askingNow !== asking) fill(waiting, approvals.map(approvalCard));
    });
    if (!opening && (messages.length || askingNow !== asking)) onChange();
    asking = askingNow;
  }

  async function follow(path, body) {
    const pieces = new Map();
    const status = h(".divider.working", {}, "Working");
    const said = [...live.children];
    setBusy(true);
    try {
      for await (const event of stream(path, body, leaving)) {
        if (event.message_type === "error_message") throw new Error(event.message);
        if (event.message_type === "ping") fill(status, event.waiting ? `${event.waiting.faults ? "Retrying" : "Waiting"}: ${event.waiting.message}` : "Working");
        else if (event.id) {
          const key = `${event.id} ${event.otid} ${event.message_type}`;
          pieces.set(key, grown(pieces.get(key), event));
        }
        keepingToTheEnd(() => fill(live, said, [...pieces.values()].map(render), status));
      }
    } finally {
      setBusy(false);
      if (!leaving.aborted) await catchUp();
    }
  }

  function approvalCard(approval) {
    const reason = h("input", { placeholder: "Reason, if any", "aria-label": "Reason" });
    const decide = (approve) => async () => {
      const { next_run_id } = await post(`/approvals/${approval.id}`, { approve, reason: reason.value || null, approver: "inspector" });
      card.remove();
      if (next_run_id && approval.conversation_id === agent.id) await follow(`/runs/${next_run_id}/stream`, {});
    };
    const card = h(
      ".card.approval",
      {},
      h("header", {}, badge(approval.for_client ? "waits for its client" : "needs approval", "warn"), h("code", {}, approval.tool)),
      h("pre", {}, pretty(approval.arguments)),
      h(".row", {}, reason, button("Deny", decide(false)), !approval.for_client && button("Approve", decide(true), "primary")),
    );
    return card;
  }

  async function say({ text }) {
    if (busy || !text.trim()) return;
    const before = newest;
    input.value = "";
    fill(live, h(".bubble.user", {}, text));
    log.scrollTop = log.scrollHeight;
    try {
      await follow(`${own}/messages`, { input: text, streaming: true, stream_tokens: true, include_compaction_messages: true });
    } finally {
      if (newest === before && !input.value) input.value = text; // It was refused, and must not be lost.
    }
  }

  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    input.form.requestSubmit();
  };
  const input = h("textarea", { name: "text", rows: 1, placeholder: `Message ${agent.name}`, "aria-label": "Message", onkeydown });
  const sendButton = h("button.primary", {}, "Send");
  const stopButton = button("Stop", () => post(`/conversations/${agent.id}/cancel`));
  const setBusy = (now) => {
    busy = sendButton.hidden = now;
    stopButton.hidden = !now;
  };

  setBusy(false);
  reported(catchUp)({ opening: true });
  const poll = setInterval(() => !busy && !document.hidden && catchUp().catch(() => {}), POLL_MILLISECONDS);
  leaving.addEventListener("abort", () => clearInterval(poll));
  return h("section.chat", {}, log, form(".composer", say, input, sendButton, stopButton));
}

// Follows a conversation: its stored messages, its runs, and the reply that is being written. Any tab can, at any time.
import { get, stream } from "./api.js";
import { useEffect, useLive, useRef, useState } from "./hooks.js";
import { keyOf } from "./messages.js";
import { refresh } from "./ui.js";

export const ALL = "all";
const [PAGE, MOST_NEW, RETRY_MILLISECONDS] = [50, 1000, 1500];

const isFull = (page, limit) => new Set(page.map(({ id }) => id)).size === limit;

export function useConversation(agent, conversation) {
  const held = useRef({ messages: [], hasEarlier: false }).current;
  const conversation_id = conversation === ALL ? null : conversation;
  const page = (query) => get(`/agents/${agent.id}/messages`, { conversation_id, ...query });
  const before = async (message) => {
    const earlier = (await page({ limit: PAGE, after: message?.id })).reverse();
    Object.assign(held, { messages: [...earlier, ...held.messages], hasEarlier: isFull(earlier, PAGE) });
  };
  const catchUp = async () => {
    if (!held.messages.length) return before();
    // From the one before the last, since a step's results are listed together, and more may have come.
    const kept = held.messages.filter(({ id }) => id !== held.messages.at(-1).id);
    const later = await page({ limit: MOST_NEW, order: "asc", after: kept.at(-1)?.id });
    const fresh = new Set(later.map(({ id }) => id));
    held.messages = [...held.messages.filter(({ id }) => !fresh.has(id)), ...later];
  };
  const load = async () => {
    // Runs first: if one had ended by then, the messages that are read after it are all there are.
    const runs = await get("/runs/", { agent_id: agent.id, conversation_id, limit: PAGE });
    const active = runs.findLast((run) => !run.completed_at);
    const [approvals, standing] = await Promise.all([
      get("/approvals/", { agent_id: agent.id, limit: 1000 }),
      active && get(`/runs/${active.id}/standing`),
    ]);
    await catchUp();
    const here = conversation === "default" ? agent.id : conversation;
    return { ...held, runs, active, standing, approvals: approvals.filter((each) => here === ALL || each.conversation_id === here) };
  };
  const live = useLive(load, [agent.id, conversation], { seconds: 2 });
  return { ...live, pieces: usePieces(live.data?.active?.id), showEarlier: () => before(held.messages[0]) };
}

// A stream sends a message in pieces, which share its id and otid.
function grown(earlier, piece) {
  if (!earlier) return piece;
  if (piece.content) earlier.content += piece.content;
  if (piece.reasoning) earlier.reasoning += piece.reasoning;
  if (piece.tool_call) earlier.tool_calls.arguments += piece.tool_call.arguments;
  return earlier;
}

// A run's messages so far. A stream that breaks is read again from its start.
function usePieces(runId) {
  const [state, setState] = useState({});
  useEffect(() => {
    if (!runId) return;
    const leaving = new AbortController();
    const read = async () => {
      const pieces = new Map();
      for await (const event of stream(`/runs/${runId}/stream`, {}, leaving.signal)) {
        if (event.message_type === "stop_reason") return true;
        if (event.waiting?.faults) pieces.clear(); // What the provider had begun is void.
        if (event.id && event.message_type !== "ping") pieces.set(keyOf(event), grown(pieces.get(keyOf(event)), event));
        if (["ping", "tool_return_message"].includes(event.message_type)) refresh();
        setState({ runId, pieces: [...pieces.values()] });
      }
    };
    (async () => {
      while (!(await read().catch(() => false)) && !leaving.signal.aborted) await new Promise((done) => setTimeout(done, RETRY_MILLISECONDS));
      refresh();
    })();
    return () => leaving.abort();
  }, [runId]);
  return runId && state.runId === runId ? state.pieces : [];
}

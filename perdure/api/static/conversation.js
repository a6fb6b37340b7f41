// Follows a conversation: its stored messages, its runs, and the reply that is being written. Any tab can, at any time.
import { get, stream } from "./api.js";
import { useEffect, useLive, useState } from "./hooks.js";
import { keyOf } from "./messages.js";
import { refresh } from "./ui.js";

export const ALL = "all";
export const PAGE = 50;
const [MOST_MESSAGES, MOST_RUNS, RETRY_MILLISECONDS] = [1000, 100, 1500];

const idsIn = (items, name) => [...new Set(items.map((item) => item[name]).filter(Boolean))];

// All that is shown is read each time, so that what has been erased or replaced goes.
async function messagesOf(route, query, wanted) {
  const messages = [];
  for (let left = wanted; left > 0; left -= MOST_MESSAGES) {
    const limit = Math.min(left, MOST_MESSAGES);
    const page = await get(route, { ...query, limit, after: messages.at(-1)?.id });
    messages.push(...page);
    if (idsIn(page, "id").length < limit) return { messages, hasMore: false };
  }
  return { messages, hasMore: true };
}

async function runsWithIds(ids) {
  const pages = Array.from({ length: Math.ceil(ids.length / MOST_RUNS) }, (_, n) => ids.slice(n * MOST_RUNS, (n + 1) * MOST_RUNS));
  return (await Promise.all(pages.map((some) => get("/runs/", { ids: some, limit: MOST_RUNS })))).flat();
}

// It shows `wanted` messages from the end or, with `fromStart`, from the start.
export function useConversation(agent, conversation, { wanted, fromStart }) {
  const conversation_id = conversation === ALL ? null : conversation;
  const ofRuns = { agent_id: agent.id, conversation_id, limit: MOST_RUNS };
  const load = async () => {
    // Runs first: if one had ended by then, the messages that are read after it are all there are.
    const unfinished = await get("/runs/", { ...ofRuns, active: true, order: "asc" });
    const active = unfinished.find((run) => run.status === "running" && !run.merged_into) ?? unfinished[0];
    const order = fromStart ? "asc" : "desc";
    const [{ messages, hasMore }, approvals, standing] = await Promise.all([
      messagesOf(`/agents/${agent.id}/messages`, { conversation_id, order }, wanted),
      get("/approvals/", { agent_id: agent.id, limit: 1000 }),
      active && get(`/runs/${active.id}/standing`),
    ]);
    if (!fromStart) messages.reverse();
    const period = hasMore && (fromStart ? { until: messages.at(-1).date } : { since: messages[0].date });
    // A run that ended before it began has no message to find it by.
    const [ofMessages, unlucky] = await Promise.all([runsWithIds(idsIn(messages, "run_id")), get("/runs/", { ...ofRuns, ...period, statuses: ["failed", "cancelled"] })]);
    const runs = new Map([...unlucky, ...ofMessages].map((run) => [run.id, run]));
    const queued = unfinished.filter((run) => run.status === "created" && !messages.some(({ run_id }) => run_id === run.id));
    const here = conversation === "default" ? agent.id : conversation;
    return { messages, hasMore, runs, active, queued, standing, approvals: approvals.filter((each) => here === ALL || each.conversation_id === here) };
  };
  const live = useLive(load, [agent.id, conversation, fromStart], { more: wanted });
  return { ...live, pieces: usePieces(live.data?.active?.id) };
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
        if (event.waiting) refresh();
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

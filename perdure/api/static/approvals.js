// Calls that wait for an answer: one card, and the inbox of all.
import { get, post } from "./api.js";
import { shown, useDraft, useLive, usePaged, useRef, useState } from "./hooks.js";
import { badge, bound, button, counted, empty, h, muted, pretty, toggle, when } from "./ui.js";
import { useLayoutEffect } from "./vendor/preact-hooks.js";

const SETTLING_MILLISECONDS = 700;

// Whether an element has only just come to its place, so that a click on it was meant for what stood there before.
function useHasJustMoved(element) {
  const [[hasMoved, setMoved], last] = [useState(true), useRef({}).current];
  const settle = () => {
    clearTimeout(last.timer);
    Object.assign(last, { top: element.current?.offsetTop, timer: setTimeout(() => setMoved(false), SETTLING_MILLISECONDS) });
    setMoved(true);
  };
  useLayoutEffect(() => {
    if (element.current.offsetTop !== last.top) settle();
  });
  // When a card goes, scrolling may bring any other to its place.
  useLayoutEffect(() => {
    addEventListener("card-gone", settle);
    return () => {
      removeEventListener("card-gone", settle);
      dispatchEvent(new Event("card-gone"));
    };
  }, []);
  return hasMoved;
}

export function AgentLink({ id, view = "chat", conversation }) {
  const { data } = useLive(() => get(`/agents/${id}`), id, { seconds: 0 });
  const place = [id, view, conversation === id ? "default" : conversation];
  return h("a", { href: `#/${place.filter(Boolean).join("/")}` }, data?.name ?? id);
}

export function Approval({ approval, namesAgent }) {
  const [reason, setReason] = useDraft(`reason for ${approval.id}`, "");
  const [edited, setEdited] = useDraft(`arguments of ${approval.id}`);
  const decide = (approve) => async () => {
    // The arguments go as text, so that the browser rounds no number.
    const verdict = { approve, reason: reason || null, approver: "inspector", arguments: approve ? edited : null };
    await post(`/approvals/${approval.id}`, verdict);
  };
  const cancel = async () => {
    const waiting = await get("/approvals/", { run_id: approval.run_id, limit: 1000 });
    if (!confirm(`Cancel this run, with its ${counted(waiting.length, "waiting call")}?`)) return;
    await post(`/agents/${approval.agent_id}/messages/cancel`, { run_ids: [approval.run_id] });
  };
  const card = useRef();
  const hasMoved = useHasJustMoved(card);
  const asker = [approval.sender, approval.context && JSON.stringify(approval.context)].filter(Boolean).join(" · ");
  const edit = edited === null ? toggle("Edit", () => setEdited(pretty(approval.arguments))) : toggle("Undo edits", () => setEdited(null));
  return h(
    ".card.approval",
    { ref: card },
    h(
      "header",
      {},
      badge(approval.for_client ? "waits for its client" : "needs approval", "warn"),
      approval.deferred && badge("deferred: the turn goes on"),
      h("code.grow", {}, approval.tool),
      namesAgent && h(AgentLink, { id: approval.agent_id, conversation: approval.conversation_id }),
    ),
    muted(`Asked ${when(approval.created_at)}${asker && ` by ${asker}`} · expires ${when(approval.expires_at)}`),
    edited === null ? h("pre", {}, pretty(approval.arguments)) : h("textarea.code", { "aria-label": "Arguments", ...bound(edited, setEdited) }),
    h(
      ".row",
      {},
      h("input", { placeholder: "Reason, if any", "aria-label": "Reason", ...bound(reason, setReason) }),
      !approval.for_client && edit,
      !approval.deferred && button("Cancel run", cancel),
      button("Deny", decide(false), "quiet", hasMoved),
      !approval.for_client && button("Approve", decide(true), "primary", hasMoved),
    ),
  );
}

export const Inbox = () =>
  shown(usePaged("/approvals/", {}), ({ items, more }) => [
    items.map((approval) => h(Approval, { key: approval.id, approval, namesAgent: true })),
    more,
    !items.length && empty("No call is waiting for an answer."),
  ]);

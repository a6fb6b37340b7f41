// Calls that wait for an answer: one card, and the inbox of all.
import { get, post } from "./api.js";
import { shown, useDraft, useLive, usePaged } from "./hooks.js";
import { badge, bound, button, empty, h, muted, pretty } from "./ui.js";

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
  const asker = [approval.sender, approval.context && JSON.stringify(approval.context)].filter(Boolean).join(" · ");
  const edit = edited === null ? button("Edit", () => setEdited(pretty(approval.arguments))) : button("Undo edits", () => setEdited(null));
  return h(
    ".card.approval",
    {},
    h(
      "header",
      {},
      badge(approval.for_client ? "waits for its client" : "needs approval", "warn"),
      h("code.grow", {}, approval.tool),
      namesAgent && h(AgentLink, { id: approval.agent_id, conversation: approval.conversation_id }),
    ),
    asker && muted(`Asked for by ${asker}`),
    edited === null ? h("pre", {}, pretty(approval.arguments)) : h("textarea.code", { "aria-label": "Arguments", ...bound(edited, setEdited) }),
    h(
      ".row",
      {},
      h("input", { placeholder: "Reason, if any", "aria-label": "Reason", ...bound(reason, setReason) }),
      !approval.for_client && edit,
      button("Deny", decide(false)),
      !approval.for_client && button("Approve", decide(true), "primary"),
    ),
  );
}

export const Inbox = () =>
  shown(usePaged("/approvals/", {}), ({ items, more }) => [
    items.map((approval) => h(Approval, { key: approval.id, approval, namesAgent: true })),
    more,
    !items.length && empty("No call is waiting for an answer."),
  ]);

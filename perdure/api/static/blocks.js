// An agent's blocks, to edit, compare and restore.
import { get, post, send } from "./api.js";
import { Loaded, shown, useDraft, useList, useLive, usePaged } from "./hooks.js";
import { badge, bound, button, diff, empty, fold, h, muted, number, when } from "./ui.js";

const changes = (block, query) =>
  h(Loaded, { load: () => get(`/blocks/${block.id}/diff`, query), about: query, draw: (found) => diff(found.diff.split("\n").slice(2)) });

const mayChange = (block) => !block.read_only || confirm("This block is read-only for the agent. Change it anyway?");

function History({ agent, block }) {
  const route = `/blocks/${block.id}`;
  const revisions = useList((limit, last) => get(`${route}/revisions`, { limit, before: last?.version }), block.id, { size: 20 });
  const row = ({ version, author, created_at }) => {
    const restore = () => mayChange(block) && post(`${route}/restore`, { version, if_version: block.version });
    const summary = [badge(`v${version}`), h("span.grow", {}, author === agent.id ? agent.name : author), muted(when(created_at))];
    return fold(".line", summary, () => [changes(block, { version }), version < block.version && button("Restore this version", restore)], { key: version });
  };
  return shown(revisions, ({ items, more }) => [items.map(row), more]);
}

function Block({ agent, block }) {
  const route = `/blocks/${block.id}`;
  const [draft, setDraft] = useDraft(block.id); // What has been typed, and the version that it began from.
  const sharers = usePaged(`${route}/agents`, {}, { size: 20, isCostly: true }).data;
  const others = sharers?.items.filter(({ id }) => id !== agent.id) ?? [];
  const { data: forAll } = useLive(async () => block.read_only && (await get(route)).read_only, [block.id, block.read_only], { seconds: 0 });
  const lock = block.read_only && `read-only for ${forAll ? "all agents" : "this agent"}`;
  const isBehind = draft && draft.version < block.version && draft.text !== block.value;
  const text = draft?.text ?? block.value;
  const type = (typed) => setDraft({ text: typed, version: isBehind ? draft.version : Math.max(block.version, draft?.version ?? 0) });
  const save = async () => {
    if (!mayChange(block)) return;
    const { version } = await send("PATCH", route, { value: text, if_version: Math.max(block.version, draft.version) });
    setDraft((now) => now && { text: now.text, version, isSaved: now.text === text });
  };
  if (draft && (draft.isSaved ? block.version >= draft.version : draft.text === block.value && block.version > draft.version)) setDraft(null);
  const onBlur = () => draft?.text === block.value && draft.version <= block.version && setDraft(null);
  const length = [...text].length;
  return h(
    ".card.block",
    {},
    h(
      "header",
      {},
      h("strong.grow", {}, block.label),
      lock && badge(lock, "warn"),
      h("span.muted.figure", { class: length > block.limit && "over" }, `${number(length)} / ${number(block.limit)}`),
    ),
    block.description && muted(block.description),
    h("textarea", { "aria-label": `Block ${block.label}`, onBlur, ...bound(text, type) }),
    isBehind && [h("p.waits", {}, "Someone has changed it since you began. Work that into your text, or overwrite it."), changes(block, { since: draft.version, version: block.version })],
    draft && !draft.isSaved && text !== block.value && h(".row", {}, button(isBehind ? "Overwrite" : "Save", save, "primary"), button("Discard", () => setDraft(null))),
    others.length > 0 && h(".row.wrap", {}, muted("Shared with"), others.map(({ id, name }) => h("a.badge.link", { href: `#/${id}/blocks` }, name)), sharers.more),
    fold(".history", `History · version ${block.version}`, () => h(History, { agent, block })),
  );
}

export const Blocks = ({ agent }) =>
  agent.blocks.length ? agent.blocks.map((block) => h(Block, { key: block.id, agent, block })) : empty("This agent has no blocks.");

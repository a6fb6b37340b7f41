import { get, post, send } from "./api.js";
import { badge, button, diff, empty, fill, fold, h, muted, number, when } from "./dom.js";

function card(agent, block) {
  const route = `/blocks/${block.id}`;
  const redraw = (changed) => root.replaceWith(card(agent, { ...changed, read_only: block.read_only }));
  const update = () => {
    root.classList.toggle("dirty", editor.value !== original);
    const length = [...editor.value].length;
    fill(size, `${number(length)} / ${number(block.limit)}`).classList.toggle("over", length > block.limit);
  };
  const editor = h("textarea", { "aria-label": `Block ${block.label}`, oninput: update }, block.value);
  const original = editor.value;
  const size = h("span.muted.figure");
  const save = async () => redraw(await send("PATCH", route, { value: editor.value, if_version: block.version }));

  const revision = (each) =>
    fold(
      ".line",
      [badge(`v${each.version}`), h("span.grow", {}, each.author === agent.id ? agent.name : each.author), muted(when(each.created_at))],
      async () => [
        diff((await get(`${route}/diff`, { version: each.version })).diff),
        each.version < block.version && button("Restore this version", async () => redraw(await post(`${route}/restore`, { version: each.version }))),
      ],
    );
  const history = async (before) => {
    const found = await get(`${route}/revisions`, { before, limit: 20 });
    const more = button("Show earlier", async () => more.replaceWith(...(await history(found.at(-1).version))));
    return [...found.map(revision), ...(found.at(-1).version > 1 ? [more] : [])];
  };
  const sharers = h(".row.wrap");
  get(`${route}/agents`).then((all) => {
    const others = all.filter(({ id }) => id !== agent.id);
    fill(sharers, others.length > 0 && muted("Shared with"), others.map(({ id, name }) => h("a.badge.link", { href: `#/${id}/blocks` }, name)));
  });

  const root = h(
    ".card.block",
    {},
    h("header", {}, h("strong.grow", {}, block.label), block.read_only && badge("read-only", "warn", "For the agent"), size),
    block.description && muted(block.description),
    editor,
    h(".row.when-dirty", {}, button("Save", save, "primary"), button("Discard", async () => redraw(await get(route)))),
    sharers,
    fold(".history", `History · version ${block.version}`, () => history()),
  );
  update();
  return root;
}

export async function blocks(agent) {
  const attached = (await get(`/agents/${agent.id}`)).blocks;
  return attached.length ? attached.map((block) => card(agent, block)) : empty("This agent has no blocks.");
}

// An agent's folders, with uploads and their progress.
import { get, post, send, upload } from "./api.js";
import { Loaded, shown, useLive, useDraft, usePaged } from "./hooks.js";
import { badge, button, counted, empty, fold, h, muted, number, picker, toggle } from "./ui.js";

const SHOWN_CHARS = 50_000;

const isBeingRead = (file) => !["completed", "error"].includes(file.processing_status);

// Asks before a change to a folder that other agents read too.
async function mayChange(agent, folderId, what) {
  const others = (await get(`/folders/${folderId}/agents`, { limit: 1000 })).filter((id) => id !== agent.id).length;
  return !others || confirm(`This folder is shared. ${what} also changes it for ${others < 999 ? counted(others, "other agent") : "999 other agents or more"}. Go on?`);
}

function fileRow(agent, file, isOpen) {
  const status = file.processing_status;
  const progress = status === "embedding" ? `${file.chunks_embedded} / ${file.total_chunks}` : `${file.pages_read} / ${file.pages ?? "?"}`;
  const state = { completed: () => muted(`${number(file.lines)} lines`), error: () => badge(status, "bad") }[status];
  const openOrClose = () => send("PATCH", `/agents/${agent.id}/files/${file.id}/${isOpen ? "close" : "open"}`);
  const load = () => get(`/folders/${file.source_id}/files/${file.id}`, { include_content: true });
  const remove = async () =>
    confirm(`Delete ${file.file_name} for good?`) && (await mayChange(agent, file.source_id, "Deleting it")) && send("DELETE", `/folders/${file.source_id}/${file.id}`);
  const draw = ({ content }) =>
    content && [
      toggle(isOpen ? "Take out of its view" : "Put in its view", openOrClose),
      content.length > SHOWN_CHARS && h("p.waits", {}, `These are the first ${number(SHOWN_CHARS)} of ${number(content.length)} characters. The agent has them all.`),
      h("pre", {}, content.slice(0, SHOWN_CHARS)),
    ];
  const unread = file.empty_pages > 0 && badge(`${counted(file.empty_pages, "page")} with no text`, "warn");
  const summary = [h("span.grow", {}, file.file_name), isOpen && badge("in view", "good"), unread, state?.() ?? badge(`${status} ${progress}`, "warn")];
  const body = () => [file.error_message && h("p.over", {}, file.error_message), button("Remove", remove, "danger"), h(Loaded, { load, about: status, draw })];
  return fold(".line", summary, body, { key: file.id });
}

function Folder({ agent, folder, inView, uploader }) {
  const rows = ({ items, more }) => [
    items.map((file) => fileRow(agent, file, inView.has(file.id))),
    more,
    !items.length && empty("This folder is empty."),
  ];
  const files = usePaged(`/folders/${folder.id}/files`, {}, { isUnderWay: ({ items }) => items.some(isBeingRead) });
  return [h(".row", {}, h("h2.grow", {}, folder.name), uploader), h(".card.lines", {}, shown(files, rows))];
}

async function newFolder(agent) {
  const name = `Files of ${agent.name.slice(0, 200)} (${agent.id.slice(-6)})`;
  const folder = (await get("/folders/", { name }))[0] ?? (await post("/folders/", { name }));
  await send("PATCH", `/agents/${agent.id}/folders/attach/${folder.id}`);
  return folder;
}

export function Files({ agent }) {
  const [own, [refusals, setRefusals]] = [`/agents/${agent.id}`, useDraft(`refused uploads of ${agent.id}`, [])];
  const held = useLive(() => Promise.all([get(`${own}/folders`), get(`${own}/files`, { is_open: true })]), agent.id);
  const uploader = (folder) => {
    const uploadEach = async (files) => {
      const [{ id }, refused] = [folder ?? (await newFolder(agent)), []];
      if (!(await mayChange(agent, id, `Uploading ${counted(files.length, "file")}`))) return;
      const store = (file, ifTaken) => upload(`/folders/${id}/upload?duplicate_handling=${ifTaken}`, file);
      const replace = (file) => (error) => (error.status === 409 && confirm(`Replace the ${file.name} that is there?`) ? store(file, "replace") : Promise.reject(error));
      for (const file of files) await store(file, "error").catch(replace(file)).catch((error) => refused.push(`${file.name}: ${error.message}`));
      setRefusals(refused);
    };
    return picker("Upload", uploadEach, { multiple: true });
  };
  const draw = ([folders, open]) => {
    const inView = new Set(open.files.map(({ id }) => id));
    if (!folders.length) return [empty("This agent has no files."), uploader()];
    return folders.map((folder) => h(Folder, { key: folder.id, agent, folder, inView, uploader: uploader(folder) }));
  };
  return [refusals.map((text) => h("p.over.refusal", {}, text)), refusals.length > 0 && h(".row", {}, button("Dismiss", () => setRefusals(null))), shown(held, draw)];
}

// An agent's folders, with uploads and their progress.
import { get, post, send, upload } from "./api.js";
import { Loaded, shown, useLive, usePaged, useState } from "./hooks.js";
import { badge, button, empty, fold, h, muted, number, picker } from "./ui.js";

const SHOWN_CHARS = 50_000;

function fileRow(agent, file, isOpen) {
  const status = file.processing_status;
  const progress = status === "embedding" ? `${file.chunks_embedded} / ${file.total_chunks}` : `${file.pages_read} / ${file.pages ?? "?"}`;
  const state = { completed: () => muted(`${number(file.lines)} lines`), error: () => badge(status, "bad") }[status];
  const toggle = () => send("PATCH", `/agents/${agent.id}/files/${file.id}/${isOpen ? "close" : "open"}`);
  const load = () => get(`/folders/${file.source_id}/files/${file.id}`, { include_content: true });
  const draw = ({ content }) =>
    content && [button(isOpen ? "Take out of its view" : "Put in its view", toggle), h("pre", {}, content.slice(0, SHOWN_CHARS))];
  const summary = [h("span.grow", {}, file.file_name), isOpen && badge("in view", "good"), state?.() ?? badge(`${status} ${progress}`, "warn")];
  const body = () => [file.error_message && h("p.over", {}, file.error_message), h(Loaded, { load, about: status, draw })];
  return fold(".line", summary, body, { key: file.id });
}

function Folder({ agent, folder, inView, uploader }) {
  const rows = ({ items, more }) => [
    items.map((file) => fileRow(agent, file, inView.has(file.id))),
    more,
    !items.length && empty("This folder is empty."),
  ];
  const files = usePaged(`/folders/${folder.id}/files`, {}, { seconds: 2 });
  return [h(".row", {}, h("h2.grow", {}, folder.name), uploader), h(".card.lines", {}, shown(files, rows))];
}

async function newFolder(agent) {
  const name = `Files of ${agent.name.slice(0, 200)} (${agent.id.slice(-6)})`;
  const folder = (await get("/folders/", { name }))[0] ?? (await post("/folders/", { name }));
  await send("PATCH", `/agents/${agent.id}/folders/attach/${folder.id}`);
  return folder;
}

export function Files({ agent }) {
  const [own, [refusals, setRefusals]] = [`/agents/${agent.id}`, useState([])];
  const held = useLive(() => Promise.all([get(`${own}/folders`), get(`${own}/files`, { is_open: true })]), agent.id);
  const uploader = (folder) => {
    const uploadEach = async (files) => {
      const [{ id }, refused] = [folder ?? (await newFolder(agent)), []];
      for (const file of files) await upload(`/folders/${id}/upload`, file).catch((error) => refused.push(`${file.name}: ${error.message}`));
      setRefusals(refused);
    };
    return picker("Upload", uploadEach, { multiple: true });
  };
  const draw = ([folders, open]) => {
    const inView = new Set(open.files.map(({ id }) => id));
    if (!folders.length) return [empty("This agent has no files."), uploader()];
    return folders.map((folder) => h(Folder, { key: folder.id, agent, folder, inView, uploader: uploader(folder) }));
  };
  return [refusals.map((text) => h("p.over.refusal", {}, text)), shown(held, draw)];
}

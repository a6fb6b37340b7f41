import { get, post, send } from "./api.js";
import { badge, button, empty, fill, fold, h, muted, number, reported } from "./dom.js";

const SHOWN_CHARS = 50_000;
const isDone = (file) => ["completed", "error"].includes(file.processing_status);

export async function files(agent) {
  const own = `/agents/${agent.id}`;
  const root = h(".stack");
  let timer;

  const row = (file, isOpen) => {
    const status = file.processing_status;
    const progress = status === "embedding" ? `${file.chunks_embedded} / ${file.total_chunks}` : `${file.pages_read} / ${file.pages ?? "?"}`;
    const toggle = () => send("PATCH", `${own}/files/${file.id}/${isOpen ? "close" : "open"}`).then(draw);
    const summary = [
      h("span.grow", {}, file.file_name),
      isOpen && badge("in view", "good"),
      status === "completed" ? muted(`${number(file.lines)} lines`) : badge(isDone(file) ? status : `${status} ${progress}`, isDone(file) ? "bad" : "warn"),
    ];
    return fold(".line", summary, async () => {
      const { content } = await get(`/folders/${file.source_id}/files/${file.id}`, { include_content: true });
      return [
        file.error_message && h("p.over", {}, file.error_message),
        content && [button(isOpen ? "Take out of its view" : "Put in its view", toggle), h("pre", {}, content.slice(0, SHOWN_CHARS))],
      ];
    });
  };

  async function draw() {
    const [folders, open] = await Promise.all([get(`${own}/folders`), get(`${own}/files`, { is_open: true })]);
    const held = await Promise.all(folders.map(({ id }) => get(`/folders/${id}/files`)));
    const inView = new Set(open.files.map(({ id }) => id));
    const card = (folder, index) => [
      h(".row", {}, h("h2.grow", {}, folder.name), uploader(async () => folder)),
      h(".card.lines", {}, held[index].length ? held[index].map((file) => row(file, inView.has(file.id))) : empty("This folder is empty.")),
    ];
    fill(root, folders.length ? folders.map(card) : [empty("This agent has no files."), uploader(newFolder)]);
    clearTimeout(timer);
    if (!held.flat().every(isDone)) timer = setTimeout(() => root.isConnected && reported(draw)(), 1000);
  }

  async function newFolder() {
    const name = `Files of ${agent.name.slice(0, 200)} (${agent.id.slice(-6)})`;
    const folder = (await get("/folders/", { name }))[0] ?? (await post("/folders/", { name }));
    await send("PATCH", `${own}/folders/attach/${folder.id}`);
    return folder;
  }

  function uploader(findFolder) {
    const onchange = async () => {
      const { id } = await findFolder();
      for (const file of picker.files) {
        const body = new FormData();
        body.set("file", file);
        await post(`/folders/${id}/upload`, body).finally(draw);
      }
    };
    const picker = h("input", { type: "file", multiple: true, hidden: true, onchange });
    return [button("Upload", () => picker.click()), picker];
  }

  await draw();
  return root;
}

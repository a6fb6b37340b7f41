import { button, dialog, field, form, h } from "./dom.js";

let askingForKey;

function askForKey() {
  askingForKey ??= new Promise((resolve, reject) => {
    const save = ({ key }) => {
      sessionStorage.setItem("key", key.trim());
      resolve();
      box.close();
    };
    const input = h("input", { name: "key", type: "password", required: true, autocomplete: "off" });
    const box = dialog("This server needs its API key", form(".stack", save, field("API key", input), h("button.primary", {}, "Open")));
    box.addEventListener("close", () => reject(new Error("This server needs its API key.")));
  }).finally(() => (askingForKey = null));
  return askingForKey;
}

async function request(method, path, body, signal) {
  const isJson = body && !(body instanceof FormData);
  const headers = { authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  if (isJson) headers["content-type"] = "application/json";
  const response = await fetch(`/v1${path}`, { method, headers, signal, body: isJson ? JSON.stringify(body) : body });
  if (response.status === 401) return askForKey().then(() => request(method, path, body, signal));
  if (response.ok) return response;
  const { detail, error } = await response.json().catch(() => ({}));
  throw new Error(detail?.message ?? detail ?? error?.message ?? `The server answered ${response.status}.`);
}

export const send = async (method, path, body) => (await request(method, path, body)).json();
export const post = (path, body = {}) => send("POST", path, body);

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return send("GET", `${path}?${new URLSearchParams(given)}`);
}

export async function download(path, name) {
  const url = URL.createObjectURL(await (await request("GET", path)).blob());
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}

export async function* stream(path, body, signal) {
  const reader = (await request("POST", path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unread + chunk.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Rows from a paged route, with a button for the next page while there may be one.
export async function paged(path, query, row, limit = 30) {
  const page = await get(path, { ...query, limit });
  const more = button("Show more", async () =>
    more.replaceWith(...(await paged(path, { ...query, after: page.at(-1).id }, row, limit))),
  );
  return [...page.map(row), ...(page.length === limit ? [more] : [])];
}

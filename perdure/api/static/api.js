// Requests to the server, with the tab's key.

export const storedKey = () => sessionStorage.getItem("key");

// An integer that a double would round is kept as its digits.
const exact = (_, value, context) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? JSON.rawJSON(context.source) : value;

async function request(method, path, body, signal) {
  const isJson = body && !(body instanceof FormData);
  const headers = { authorization: `Bearer ${storedKey() ?? ""}`, ...(isJson && { "content-type": "application/json" }) };
  const response = await fetch(`/v1${path}`, { method, headers, signal, body: isJson ? JSON.stringify(body) : body }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const { detail, error } = await response.json().catch(() => ({}));
  const message = detail?.message ?? detail ?? error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const send = async (method, path, body) => JSON.parse((await (await request(method, path, body)).text()) || "null", exact);
export const post = (path, body = {}) => send("POST", path, body);

export function get(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const given = pairs.filter(([, value]) => value != null && value !== "");
  return send("GET", `${path}?${new URLSearchParams(given)}`);
}

export function upload(path, file, fields = {}) {
  const body = new FormData();
  Object.entries({ file, ...fields }).forEach(([name, value]) => body.set(name, value));
  return post(path, body);
}

export async function download(path, name) {
  const href = URL.createObjectURL(await (await request("GET", path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

// Without a body, it is a GET.
export async function* stream(path, body, signal, onOpen) {
  const reader = (await request(body ? "POST" : "GET", path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  onOpen?.();
  try {
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = (unread + chunk.value).split("\n");
      unread = lines.pop();
      for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

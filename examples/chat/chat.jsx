// A customer's chat, straight to Perdure with a talk key. docs/customers.md says how to run it.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, isToolUIPart, getToolName, lastAssistantMessageIsCompleteWithToolCalls } from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

// A real page gets these from its own backend, when the customer logs in.
const given = new URLSearchParams(location.hash.slice(1));
const server = `${given.get("server") ?? "http://127.0.0.1:8283"}/v1`;
const api = `${server}/agents/${encodeURIComponent(given.get("agent"))}/ui`;
const headers = { authorization: `Bearer ${given.get("key")}` };
const transport = new DefaultChatTransport({ api, headers });

async function call(method, url, body) {
  const answer = await fetch(url, {
    method,
    headers: { ...headers, "content-type": "application/json" },
    body: body && JSON.stringify(body),
  });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

function Part({ part }) {
  if (part.type === "text" || part.type === "reasoning") return <p className={part.type}>{part.text}</p>;
  if (part.type === "file") return <p className="file">{part.filename ?? part.mediaType}</p>;
  if (!isToolUIPart(part)) return null;
  return <p className="tool">{`${getToolName(part)}: ${JSON.stringify(part.output ?? part.errorText ?? "…")}`}</p>;
}

function Chat({ id, history, onChange }) {
  const [rated, setRated] = useState({});
  const chat = useChat({
    id,
    transport,
    messages: history,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithToolCalls,
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName === "page_title") chat.addToolOutput({ tool: toolName, toolCallId, output: document.title });
    },
    onFinish({ isDisconnect, message }) {
      if (isDisconnect || message.metadata?.error === "server_stopping") reconnect();
      else onChange();
    },
  });
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const lastAsked = chat.messages.findLast((message) => message.role === "user");

  const readHistory = () => call("GET", `${api}/${encodeURIComponent(id)}`);
  useEffect(() => void resume(history), []);

  // As `resume: true`. But a reply that ends just after the history was read has no stream left, so read that again.
  async function resume(known) {
    await chat.resumeStream();
    if (known.at(-1)?.role !== "user") return;
    const latest = await readHistory().catch(() => known);
    chat.setMessages((shown) => (shown.at(-1)?.id === known.at(-1).id ? latest : shown));
  }

  // The reply goes on without us, and may have ended by the time that the server is back.
  async function reconnect() {
    const known = await readHistory().catch(() => null);
    if (!known) return setTimeout(reconnect, 1000);
    chat.setMessages(known);
    chat.clearError();
    await resume(known);
  }

  function send(event) {
    event.preventDefault();
    const { text, files } = event.target.elements;
    const messageId = event.nativeEvent.submitter?.name === "edit" ? lastAsked.id : undefined;
    const attached = new DataTransfer();
    for (const file of files.files) attached.items.add(file);
    chat.sendMessage({ text: text.value, files: attached.files, messageId });
    event.target.reset();
  }

  function stop() {
    chat.stop();
    call("POST", `${api}/${encodeURIComponent(id)}/stop`);
  }

  async function rate(stepId, feedback) {
    await call("PATCH", `${server}/steps/${stepId}/feedback`, { feedback });
    setRated({ ...rated, [stepId]: feedback });
  }

  return (
    <main>
      {chat.messages.map(({ id, role, parts, metadata }) => (
        <article key={id} className={role}>
          {parts.map((part, index) => <Part key={index} part={part} />)}
          {metadata?.step_id && ["positive", "negative"].map((feedback) => (
            <button key={feedback} disabled={rated[metadata.step_id] === feedback} onClick={() => rate(metadata.step_id, feedback)}>
              {feedback === "positive" ? "Good" : "Bad"}
            </button>
          ))}
        </article>
      ))}
      {chat.error && <p role="alert">{chat.error.message}</p>}
      <form onSubmit={send}>
        <input name="text" aria-label="Message" autoComplete="off" required />
        <input name="files" aria-label="Files" type="file" multiple />
        <button disabled={isBusy}>Send</button>
        <button name="edit" disabled={isBusy || !lastAsked}>Replace my last</button>
        <button type="button" disabled={isBusy || !lastAsked} onClick={() => chat.regenerate()}>Regenerate</button>
        <button type="button" disabled={!isBusy} onClick={stop}>Stop</button>
      </form>
    </main>
  );
}

function App() {
  const [id, setId] = useState(sessionStorage.chat ?? crypto.randomUUID());
  const [opened, setOpened] = useState();
  const [chats, setChats] = useState([]);
  const list = () => call("GET", `${server}/conversations/?order_by=last_message_at`).then(setChats);

  useEffect(() => {
    sessionStorage.chat = id;
    call("GET", `${api}/${encodeURIComponent(id)}`).then((history) => setOpened({ id, history }));
    list();
  }, [id]);

  return (
    <>
      <nav>
        <button onClick={() => setId(crypto.randomUUID())}>New chat</button>
        {chats.map((each) => <button key={each.id} onClick={() => setId(each.id)}>{each.summary ?? "Chat"}</button>)}
      </nav>
      {opened?.id === id && <Chat key={id} {...opened} onChange={list} />}
    </>
  );
}

createRoot(document.getElementById("chat")).render(<App />);

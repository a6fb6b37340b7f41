// The frame: who is signed in, which page the address names, and an agent's views.
import { AgentList } from "./agents.js";
import { download, get, post } from "./api.js";
import { Inbox } from "./approvals.js";
import { Audit } from "./audit.js";
import { Blocks } from "./blocks.js";
import { Chat } from "./chat.js";
import { Context } from "./context.js";
import { Facts } from "./facts.js";
import { Files } from "./files.js";
import { focusOn, keepFocusIn } from "./focus.js";
import { Home } from "./home.js";
import { useDraft, useEffect, useFeed, useLive, useRef, useState } from "./hooks.js";
import { Rules } from "./rules.js";
import { Runs } from "./runs.js";
import { Schedules } from "./schedules.js";
import { Search } from "./search.js";
import { Settings } from "./settings.js";
import { isBackFromProvider, SignIn } from "./sign-in.js";
import { Skills } from "./skills.js";
import { badge, button, empty, h, muted, skip, toggle } from "./ui.js";
import { render } from "./vendor/preact.js";

const PANELS = { Context, Blocks, Search, Facts, Files, Skills, Runs, Rules, Schedules, Settings };
const PAGES = new Map([["approvals", ["Approvals", Inbox]], ["audit", ["Audit log", Audit]]]);
const back = h("a.back", { href: "#/", "aria-label": "All agents", onClick: () => focusOn(document.querySelector(".side")) }, "‹");

function page(title, content) {
  document.title = `${title} · Perdure`;
  return h("main.page", {}, h("header.top", {}, back, h("h1", {}, title)), h("section.panel", { tabindex: 0 }, content));
}

function AgentPage({ id, view, linked }) {
  const { data: agent, error } = useLive(() => get(`/agents/${id}`), id);
  const [conversation, choose] = useDraft(`conversation of ${id}`, "default");
  useEffect(() => {
    if (!linked) return;
    choose(linked);
    location.replace(`#/${id}/${view}`); // Or a reload would undo a later choice.
  }, [linked]);
  if ([404, 422].includes(error?.status)) return page("No such agent", empty("It may have been deleted. ", h("a", { href: "#/" }, "See all agents")));
  if (!agent) return page("Agent", empty(error?.message ?? "Loading…"));
  document.title = `${agent.name} · Perdure`;
  const resume = async () => {
    if ((await post(`/agents/${id}/resume`)).paused) throw new Error(`It stays paused with its template ${agent.template}. Resume that in the overview.`);
  };
  const tab = (name) => {
    const own = name.toLowerCase();
    return h(`a.tab-${own}`, { href: `#/${id}/${own}`, "aria-current": own === view ? "page" : null }, name);
  };
  const [, Panel] = Object.entries(PANELS).find(([name]) => name.toLowerCase() === view) ?? [null, Context];
  return h(
    "main.agent",
    { "data-view": view },
    h(
      "header.top",
      {},
      back,
      skip("Skip to the end of the chat", ".chat :is(.composer textarea, .log:last-child)"),
      h(".title", {}, h("h1", {}, agent.name), muted(agent.model, h("span.wide", {}, ` · ${id}`))),
      agent.paused && badge("paused", "warn"),
      toggle(agent.paused ? "Resume" : "Pause", agent.paused ? resume : () => post(`/agents/${id}/pause`)),
      button("Export", () => download(`/agents/${id}/export`, `${agent.name}.af`)),
    ),
    h("nav.tabs", { "aria-label": "Views" }, ["Chat", ...Object.keys(PANELS)].map(tab)),
    h("section.panel", { tabindex: 0 }, h(Panel, { agent, conversation })),
    h(Chat, { agent, conversation, choose }),
  );
}

function App() {
  const [[hash, setHash], [needsKey, setNeedsKey]] = [useState(location.hash), useState(isBackFromProvider)];
  useEffect(() => {
    addEventListener("hashchange", () => setHash(location.hash));
    addEventListener("unauthorized", () => setNeedsKey(true));
    setHash(location.hash);
  }, []);
  const [, place = "", view = "chat", linked] = hash.match(/^#\/([\w-]+)(?:\/(\w+)(?:\/([\w-]+))?)?$/) ?? [];
  const isAgent = place.startsWith("agent-");
  useFeed(isAgent ? `/agents/${place}/events` : "/events", isAgent ? 0.5 : 3);
  const lastPlace = useRef(place);
  useEffect(() => {
    if (place !== lastPlace.current && !needsKey) focusOn(document.querySelector(place ? "main" : ".side"));
    lastPlace.current = place;
  }, [place]);
  if (needsKey) return h(SignIn);
  const [title, View] = PAGES.get(place) ?? ["Overview", Home];
  const content = isAgent ? h(AgentPage, { key: place, id: place, view, linked }) : page(title, h(View));
  return h(".frame", { class: place && "has-page" }, h(AgentList, { place }), content);
}

keepFocusIn(document.getElementById("app"));
render(h(App), document.getElementById("app"));

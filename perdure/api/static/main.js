import { agentList } from "./agents.js";
import { download, get } from "./api.js";
import { blocks } from "./blocks.js";
import { chat } from "./chat.js";
import { context } from "./context.js";
import { button, empty, fill, h, muted, reported } from "./dom.js";
import { facts } from "./facts.js";
import { files } from "./files.js";
import { rules } from "./rules.js";
import { runs } from "./runs.js";
import { search } from "./search.js";

const PANELS = { context, blocks, search, facts, files, runs, rules };
const main = document.getElementById("agent");
const showAgents = agentList(document.getElementById("agents"));
let view;

function welcome() {
  const hint = "Pick an agent to talk to it, and to see exactly what it sees.";
  fill(main, h(".welcome", {}, h("img", { src: "/inspector/icon.svg", alt: "" }), h("h1", {}, "See inside an agent"), empty(hint)));
}

function agentView(agent) {
  const [tabs, panel, leaving] = [h("nav.tabs", { "aria-label": "Views" }), h("section.panel"), new AbortController()];
  let [current, draws] = [null, 0];
  // What someone is typing or reading closely is not redrawn under them.
  const isInUse = () => panel.querySelector(".dirty, details[open]:not(.auto)");
  const draw = async () => {
    const [name, mine] = [current in PANELS ? current : "context", ++draws];
    const content = await PANELS[name](agent).catch((error) => empty(error.message));
    if (mine === draws && !isInUse()) fill(panel, content);
  };
  const refresh = () => current !== "search" && !isInUse() && draw();
  const header = h(
    "header.top",
    {},
    h("a.back", { href: "#/", "aria-label": "All agents" }, "‹"),
    h(".title", {}, h("h1", {}, agent.name), muted(agent.model, h("span.wide", {}, ` · ${agent.id}`))),
    button("Export", () => download(`/agents/${agent.id}/export`, `${agent.name}.af`)),
  );
  fill(main, header, tabs, chat(agent, refresh, leaving.signal), panel);
  const show = (name) => {
    main.dataset.view = current = name;
    const tab = (each) =>
      h(`a.tab-${each}`, { href: `#/${agent.id}/${each}`, "aria-current": each === name && "page" }, each[0].toUpperCase() + each.slice(1));
    fill(tabs, ["chat", ...Object.keys(PANELS)].map(tab));
    fill(panel);
    return draw();
  };
  return { id: agent.id, show, leave: () => leaving.abort() };
}

async function route() {
  const [, id, panel = "chat"] = location.hash.match(/^#\/(agent-[\w-]+)(?:\/(\w+))?$/) ?? [];
  document.body.classList.toggle("has-agent", Boolean(id));
  if (id !== view?.id || !id) {
    view?.leave();
    view = null;
    welcome();
    await showAgents(id);
    const agent = id && (await get(`/agents/${id}`));
    if (!agent || view || !location.hash.includes(id)) return;
    document.title = `${agent.name} · Perdure`;
    view = agentView(agent);
  }
  await view.show(panel);
}

addEventListener("hashchange", reported(route));
reported(route)();

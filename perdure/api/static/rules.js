// The rule machine, and where it stands.
import { get } from "./api.js";
import { ALL } from "./conversation.js";
import { drawing } from "./graph.js";
import { shown, useLive } from "./hooks.js";
import { badge, h, muted } from "./ui.js";

const list = (label, names) => names.length > 0 && h(".row.wrap", {}, muted(label), names.map((name) => badge(name)));

function draw(machine) {
  const state = machine.run_id ? machine.state : machine.start_state;
  return [
    h(".card.graph", {}, drawing(machine.graph)),
    state !== machine.state && h(".card.ended", {}, list("Its last run ended in", [machine.state])),
    h(
      ".card.standing",
      {},
      h("header", {}, h("strong.grow", {}, machine.run_id ? "In this run" : "At the start of its next run"), state && badge(`state: ${state}`, "good")),
      list(machine.must_call ? "It must call one of" : "It may call", machine.allowed_tools) || muted("It may call no tool."),
      list("Before it can end", machine.required_before_exit),
      list("So far", Object.entries(machine.calls).map(([name, count]) => `${name} × ${count}`)),
    ),
  ];
}

export const Rules = ({ agent, conversation }) =>
  shown(useLive(() => get(`/agents/${agent.id}/rules`, { conversation_id: conversation === ALL ? null : conversation }), [agent.id, conversation]), draw);

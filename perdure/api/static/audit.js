// The audit log, of everything or of one thing.
import { download } from "./api.js";
import { shown, usePaged, useState } from "./hooks.js";
import { button, empty, field, fold, form, h, table, when } from "./ui.js";

const HEAD = ["When", "Who", "What", "Outcome", "About", "From"];

const cells = (entry) => [when(entry.created_at), entry.actor, `${entry.action} ${entry.fields.join(", ")}`, entry.outcome, entry.ids.join(" "), entry.address];

const Entries = ({ wanted }) =>
  shown(usePaged("/audit", wanted, { size: 20 }), ({ items, more }) => (items.length ? [h(".audit", {}, table("Audit log", HEAD, items.map(cells))), more] : empty("Nothing is logged.")));

export const auditOf = (about) => fold(".history", "Who has changed it", () => h(Entries, { wanted: { about } }));

export function Audit() {
  const [wanted, setWanted] = useState({});
  const given = Object.entries(wanted).filter(([, value]) => value);
  const inputs = Object.entries({ actor: "Who", action: "What", about: "About an id" }).map(([name, label]) => field(label, h("input", { name })));
  const save = () => download(`/audit/export?${new URLSearchParams(given)}`, "audit.jsonl");
  return [form(".row.wrap.fields", setWanted, inputs, h("button.primary", {}, "Filter"), button("Export", save)), h(".card", {}, h(Entries, { wanted }))];
}

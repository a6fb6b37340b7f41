// An agent's skills, to add, read and remove.
import { get, send, upload } from "./api.js";
import { Loaded, shown, useLive } from "./hooks.js";
import { badge, button, counted, empty, fold, h, muted, picker } from "./ui.js";

const FRONT_MATTER_NAME = /^name:\s*["']?([\w-]+)/m;

export function Skills({ agent }) {
  const own = `/agents/${agent.id}/skills`;
  const add = async ([file]) => {
    // The text is only to find its name. The server gets the bytes, and works out their encoding.
    const name = (await file.text()).match(FRONT_MATTER_NAME)?.[1].toLowerCase();
    const mayReplace = (await get(own)).some((skill) => !name || file.name.endsWith(".zip") || skill.name === name);
    if (mayReplace && !confirm("This replaces all the files of any skill of the same name, for all who share it. Go on?")) return;
    await upload(`${own}/upload`, file);
  };
  const row = ({ id, name, description, version, created_with }) => {
    const fate = created_with === agent.id ? `Unless another agent has it, it is deleted with its ${counted(version, "version")}.` : "It stays for other agents.";
    const remove = () => confirm(`Remove ${name}? ${fate}`) && send("DELETE", `${own}/${name}`);
    const file = ([path, text]) => fold(".event", h("code", {}, path), () => h("pre", {}, text), { startsOpen: path === "SKILL.md" });
    const draw = ({ files, binary_files }) => [Object.entries(files).map(file), Object.keys(binary_files ?? {}).map((path) => h("code", {}, path))];
    const body = () => [h(Loaded, { load: () => get(`${own}/${name}`), about: version, draw }), button("Remove", remove, "danger")];
    return fold(".line", [h("strong", {}, name), h("span.grow", {}, muted(description)), badge(`v${version}`)], body, { key: id });
  };
  return [
    h(".row", {}, h("span.grow", {}, muted("Add a SKILL.md, or a zip of a skill's folder.")), picker("Add a skill", add, { accept: ".md,.zip" })),
    shown(useLive(() => get(own), agent.id), (all) => (all.length ? h(".card.lines", {}, all.map(row)) : empty("This agent has no skills."))),
  ];
}

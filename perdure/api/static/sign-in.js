// Asks for an API key, in place of the whole page.
import { get, storedKey } from "./api.js";
import { useState } from "./hooks.js";
import { field, form, h } from "./ui.js";

// Drafts go too, since the next key may be another tenant's.
export function signOut() {
  sessionStorage.clear();
  location.reload();
}

export function SignIn() {
  const [problem, setProblem] = useState(storedKey() ? "The server no longer takes this tab's key." : "");
  const open = async ({ key }) => {
    if (!/^[!-~]+$/.test(key.trim())) return setProblem("A key has only plain letters, digits and signs. Remove any quotes or spaces.");
    sessionStorage.setItem("key", key.trim());
    try {
      const { tenant } = await get("/keys/current");
      if (tenant !== sessionStorage.getItem("tenant")) sessionStorage.clear(); // The drafts were another's.
      Object.entries({ key: key.trim(), tenant }).forEach(([name, value]) => sessionStorage.setItem(name, value));
      location.reload();
    } catch (error) {
      sessionStorage.removeItem("key");
      setProblem(error.status === 401 ? "The server does not take that key." : error.message);
    }
  };
  return form(
    ".card.sign-in",
    open,
    h("h1", {}, "This server needs an API key"),
    field("API key", h("input", { name: "key", type: "password", required: true, autocomplete: "off", autofocus: true })),
    h("p.over", { role: "alert" }, problem),
    h("button.primary", {}, "Open"),
  );
}

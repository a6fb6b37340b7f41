// Asks for an API key, or sends the person to the identity provider, in place of the whole page.
import { get, post, storedKey } from "./api.js";
import { useEffect, useState } from "./hooks.js";
import { button, field, form, h } from "./ui.js";

const HERE = location.origin + location.pathname;
const base64url = (bytes) => btoa(String.fromCharCode(...new Uint8Array(bytes))).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
const random = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

export const isBackFromProvider = () => new URLSearchParams(location.search).has("state");

// Drafts go too, since the next key may be another tenant's.
export function signOut() {
  sessionStorage.clear();
  location.reload();
}

async function leaveFor(address) {
  const [url, state, verifier] = [new URL(address), random(), random()];
  const challenge = base64url(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier)));
  const added = { redirect_uri: HERE, state, code_challenge: challenge, code_challenge_method: "S256" };
  Object.entries(added).forEach(([name, value]) => url.searchParams.set(name, value));
  sessionStorage.setItem("sign-in", JSON.stringify({ state, verifier, hash: location.hash }));
  location.assign(url);
}

async function tokenFromProvider() {
  const [answer, begun] = [new URLSearchParams(location.search), JSON.parse(sessionStorage.getItem("sign-in"))];
  sessionStorage.removeItem("sign-in");
  history.replaceState(null, "", HERE + (begun?.hash ?? ""));
  if (answer.get("state") !== begun?.state) throw new Error("That sign-in was not begun in this tab. Try again.");
  if (answer.has("error")) throw new Error(`The identity provider refused: ${answer.get("error_description") ?? answer.get("error")}`);
  return (await post("/sign-in", { code: answer.get("code"), code_verifier: begun.verifier, redirect_uri: HERE })).token;
}

async function enterWith(key) {
  sessionStorage.setItem("key", key);
  try {
    const { tenant } = await get("/keys/current");
    if (tenant !== sessionStorage.getItem("tenant")) sessionStorage.clear(); // The drafts were another's.
    Object.entries({ key, tenant }).forEach(([name, value]) => sessionStorage.setItem(name, value));
    location.reload();
  } catch (error) {
    sessionStorage.removeItem("key");
    throw error;
  }
}

export function SignIn() {
  const [problem, setProblem] = useState(storedKey() && !isBackFromProvider() ? "The server no longer takes this tab's key." : "");
  const [provider, setProvider] = useState(null);
  const show = (error) => setProblem(error.message);
  useEffect(() => {
    get("/sign-in").then(({ url }) => setProvider(url), show);
    if (isBackFromProvider()) tokenFromProvider().then(enterWith).catch(show);
  }, []);
  const open = async ({ key }) => {
    if (!/^[!-~]+$/.test(key.trim())) return setProblem("A key has only plain letters, digits and signs. Remove any quotes or spaces.");
    await enterWith(key.trim()).catch((error) => setProblem(error.status === 401 ? "The server does not take that key." : error.message));
  };
  return form(
    ".card.sign-in",
    open,
    h("h1", {}, provider ? "Sign in" : "This server needs an API key"),
    provider && button("Use single sign-on", () => leaveFor(provider).catch(show)),
    field("API key", h("input", { name: "key", type: "password", required: true, autocomplete: "off", autofocus: true })),
    h("p.over", { role: "alert" }, problem),
    h("button.primary", {}, "Open"),
  );
}

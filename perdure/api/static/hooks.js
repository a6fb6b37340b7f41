// How views hold state: data that follows the server, and text that outlasts the view.
import { get, stream } from "./api.js";
import { button, empty } from "./ui.js";
import { useEffect, useRef, useState } from "./vendor/preact-hooks.js";

export { useEffect, useRef, useState };

const MOST_AT_ONCE = 1000;
const RECONNECT_MILLISECONDS = 2000;
const SOON_SECONDS = 2;
export const QUIET_SECONDS = 15;

// Has every view read again when a feed of events moves, at most once in so many seconds.
export function useFeed(path, seconds) {
  useEffect(() => {
    let [leaving, timer, isDue] = [];
    const moved = () => {
      if ((isDue = Boolean(timer))) return;
      dispatchEvent(new Event("feed"));
      timer = setTimeout(() => {
        timer = null;
        if (isDue) moved();
      }, 1000 * seconds);
    };
    const follow = async ({ signal }) => {
      while (!signal.aborted) {
        try {
          // Its opening counts as a move, for what has happened since the views last read.
          for await (const _ of stream(`${path}?stream=true&after=latest`, null, signal, moved)) moved();
        } catch (error) {
          if (error.status < 500) return;
        }
        await new Promise((done) => setTimeout(done, RECONNECT_MILLISECONDS));
        if (!signal.aborted) moved(); // To show an outage.
      }
    };
    // A browser has few connections to a server, so a hidden tab gives its own up.
    const followIfSeen = () => {
      leaving?.abort();
      if (!document.hidden) follow((leaving = new AbortController()));
    };
    followIfSeen();
    addEventListener("visibilitychange", followIfSeen);
    return () => {
      leaving?.abort();
      clearTimeout(timer);
      removeEventListener("visibilitychange", followIfSeen);
    };
  }, [path]);
}

// What `load` gives, read again when the feed moves and after any action. The last good value stands while it fails.
// `seconds` is for changes that no event tells of. With 0 it is read once, and with `isCostly` not for the feed.
// While `isUnderWay(data)`, it is read more often.
// It is dropped when `about` changes. A change of `more` only has it read again.
export function useLive(load, about, { seconds = QUIET_SECONDS, more, isCostly, isUnderWay } = {}) {
  const [subject, [state, setState]] = [JSON.stringify(about), useState({})];
  useEffect(() => {
    let [timer, isLoading, isDue, isOver] = [];
    const read = async () => {
      clearTimeout(timer);
      if ((isDue = isLoading)) return;
      isLoading = true;
      const news = await load().then((data) => ({ data, error: null }), (error) => ({ error }));
      isLoading = false;
      if (isOver) return;
      setState((old) => ({ ...(old.subject === subject && old), subject, ...news }));
      const mayPass = news.error && !(news.error.status < 500);
      const isSoon = mayPass || (news.data && isUnderWay?.(news.data));
      if (isDue) read();
      else if (seconds || mayPass) timer = setTimeout(seconds ? readIfSeen : read, 1000 * (isSoon ? SOON_SECONDS : seconds));
    };
    // What is behind a dialog stands still, since the dialog would go with its row.
    const readIfSeen = () => {
      if (!document.hidden && !document.querySelector("dialog[open]")) return read();
      clearTimeout(timer);
      timer = setTimeout(readIfSeen, 1000);
    };
    const events = seconds ? ["refresh", "visibilitychange", ...(isCostly ? [] : ["feed"])] : [];
    events.forEach((name) => addEventListener(name, readIfSeen));
    read();
    return () => {
      isOver = true;
      clearTimeout(timer);
      events.forEach((name) => removeEventListener(name, readIfSeen));
    };
  }, [subject, more]);
  return state.subject === subject ? state : {};
}

// Draws live data once it is there, and says so if it has gone stale.
export function shown({ data, error }, draw) {
  if (data === undefined) return empty(error?.message ?? "Loading…");
  return [error && empty(`This may be out of date. ${error.message}`), draw(data)];
}

export const Loaded = ({ load, about, seconds = 0, isCostly, draw }) => shown(useLive(load, about, { seconds, isCostly }), draw);

// A live list whose data is `{items, more}`, where `more` is a button if there may be more.
// `page(limit, last, count)` gives the items that follow those read so far.
export function useList(page, about, { size = 30, ...options } = {}) {
  const [subject, [grown, setGrown]] = [JSON.stringify(about), useState({})];
  const wanted = grown.subject === subject ? grown.wanted : size;
  const load = async () => {
    const items = [];
    for (let isFull = true; isFull && items.length < wanted; ) {
      const limit = Math.min(wanted - items.length, MOST_AT_ONCE);
      isFull = items.length + limit === items.push(...(await page(limit, items.at(-1), items.length)));
    }
    return { items, more: items.length === wanted && button("Show more", () => setGrown({ subject, wanted: wanted + size })) };
  };
  return useLive(load, about, { ...options, more: wanted });
}

export const usePaged = (path, query, options) =>
  useList((limit, last) => get(path, { ...query, limit, after: last?.id }), [path, query], options);

// Like `useState`, but kept in the tab through a change of view or a reload. Null removes it.
export function useDraft(name, blank = null) {
  const [key, [, redraw]] = [`draft ${name}`, useState()];
  const read = () => JSON.parse(sessionStorage.getItem(key)) ?? blank;
  const set = (change) => {
    const value = typeof change === "function" ? change(read()) : change;
    if (value === null) sessionStorage.removeItem(key);
    else sessionStorage.setItem(key, JSON.stringify(value));
    redraw({});
  };
  return [read(), set];
}

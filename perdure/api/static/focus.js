// Keeps the keyboard's place when the element that has the focus goes, as an approved card or a spent button does.

const CONTROLS = "a, button, input, select, textarea";

// Any element can take the focus this way, without becoming a stop for Tab.
export function focusOn(element) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

// A neighbour, or else what was around it. Never a control, which a second Enter would work unread.
function heirOf({ target, nextSibling, previousSibling }) {
  const mayInherit = (node) => node instanceof HTMLElement && node.checkVisibility() && !node.matches(CONTROLS);
  return [nextSibling, previousSibling].find(mayInherit) ?? target;
}

export function keepFocusIn(root) {
  let focused;
  root.addEventListener("focusin", ({ target }) => (focused = target));
  root.addEventListener("pointerdown", () => (focused = null));
  new MutationObserver((changes) => {
    if (!focused || document.activeElement !== document.body) return;
    const removal = changes.find(({ target, removedNodes }) => target.isConnected && [...removedNodes].some((node) => node.contains(focused)));
    if (!removal) return;
    if (focused.isConnected) focused.focus(); // It has only been moved.
    else focusOn(heirOf(removal));
  }).observe(root, { childList: true, subtree: true });
}

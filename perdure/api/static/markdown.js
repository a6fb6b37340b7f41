// Markdown as elements. It is only lexed, so HTML in it stays text, and an image is a link that loads nothing.
import { h } from "./ui.js";
import { Lexer } from "./vendor/marked.js";

const LONGEST = 50_000; // Lexing can take quadratic time.
const PLAIN = { paragraph: "p", strong: "strong", em: "em", del: "del", blockquote: "blockquote", list_item: "li" };

const inside = (token) => token.tokens?.map(node) ?? token.text;

function node(token) {
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "text":
    case "escape":
      return inside(token);
    case "heading":
      return h(`h${Math.min(token.depth + 2, 6)}`, {}, inside(token));
    case "code":
      return h("pre", {}, token.text);
    case "codespan":
      return h("code", {}, token.text);
    case "br":
    case "hr":
      return h(token.type);
    case "list":
      return h(token.ordered ? "ol" : "ul", { start: token.ordered ? token.start : null }, token.items.map(node));
    case "table": {
      const row = (tag) => (cells) => h("tr", {}, cells.map((cell) => h(tag, { style: { textAlign: cell.align } }, inside(cell))));
      return h("table", {}, h("thead", {}, row("th")(token.header)), h("tbody", {}, token.rows.map(row("td"))));
    }
    case "link":
    case "image":
      if (!/^(https?:\/\/|mailto:)/i.test(token.href)) return token.raw;
      return h("a", { href: token.href, title: token.href, target: "_blank", rel: "noreferrer" }, token.text ? inside(token) : token.href);
    default:
      return PLAIN[token.type] ? h(PLAIN[token.type], {}, inside(token)) : token.raw;
  }
}

export function markdown(text) {
  try {
    return text.length > LONGEST ? text : new Lexer({ gfm: true, breaks: true }).lex(text).map(node);
  } catch {
    return text; // It is nested too deep.
  }
}

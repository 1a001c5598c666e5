// Markdown as elements. Only the lexer is the library's, so no HTML is ever parsed, and nothing is fetched.

import { lexer } from "./lib/marked.js";
import { html } from "./ui.js";

const SAFE_LINK = /^(https?|mailto):/i;
const TAGS = { paragraph: "p", strong: "strong", em: "em", del: "del", blockquote: "blockquote" };

// `spell` turns each run of plain text into what is shown.
export function markdown(text, spell) {
  const all = (tokens) => tokens.map(one);
  const cells = (Tag, row) => html`<tr>${row.map((cell) => html`<${Tag}>${all(cell.tokens)}<//>`)}</tr>`;

  function one(token) {
    if (TAGS[token.type]) return html`<${TAGS[token.type]}>${all(token.tokens)}<//>`;
    switch (token.type) {
      case "heading":
        return html`<p><strong>${all(token.tokens)}</strong></p>`;
      case "list":
        return html`<${token.ordered ? "ol" : "ul"} start=${token.start || null}>
          ${token.items.map((item) => html`<li>${all(item.tokens)}</li>`)}
        <//>`;
      case "table":
        return html`<table><thead>${cells("th", token.header)}</thead><tbody>${token.rows.map((row) => cells("td", row))}</tbody></table>`;
      case "code":
        return html`<pre><code>${spell(token.text)}</code></pre>`;
      case "codespan":
        return html`<code>${spell(token.text)}</code>`;
      case "link":
        return SAFE_LINK.test(token.href)
          ? html`<a href=${token.href} title=${token.href} target="_blank" rel="noopener noreferrer">${all(token.tokens)}</a>`
          : all(token.tokens);
      case "br":
        return html`<br />`;
      case "hr":
        return html`<hr />`;
      case "space":
        return null;
      default:
        return token.type === "text" && token.tokens ? all(token.tokens) : spell(token.text ?? token.raw);
    }
  }
  return all(lexer(text, { gfm: true, breaks: true }));
}

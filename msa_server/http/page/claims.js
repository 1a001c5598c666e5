// Marks each sentence of a finished answer with the passages that support it, or as unsupported.

import { byId, element } from "./dom.js";

export function showClaims({ text, claims }) {
  const characters = [...text]; // Spans count code points.
  const parts = [];
  let end = 0;
  for (const claim of claims) {
    parts.push(characters.slice(end, claim.span.start).join(""), marked(claim));
    end = claim.span.end;
  }
  byId("answer").replaceChildren(...parts, characters.slice(end).join(""));
}

function marked({ text, sources, unsupported }) {
  if (unsupported.length) {
    return element("mark", { className: "unsupported", title: `No passage holds ${unsupported.join(", ")}` }, text);
  }
  const title = sources.map((source) => `[${source.number}] ${source.text}`).join("\n");
  const claim = element("span", { className: "claim", title }, text);
  claim.dataset.sources = [...new Set(sources.map((source) => `[${source.number}]`))].join("");
  return claim;
}

// Shows a document, at a citation's place if that is still there.

import { call, inBank } from "./api.js";
import { Dialog, html, Problem, useEffect, useRef, useState } from "./ui.js";

// Of a long document, so much is shown on each side of the place until the reader asks for all.
const NEARBY_CHARACTERS = 50_000;

export const placeOf = ({ page, slide, sheet, headings }) =>
  [page && `page ${page}`, slide && `slide ${slide}`, sheet && `sheet ${sheet}`, headings.join(" › ")].filter(Boolean).join(", ");

// A span counts code points, and a JavaScript string counts UTF-16 units.
function unitsIn(text, codePoints) {
  let units = 0;
  for (let count = 0; count < codePoints; count++) units += text.codePointAt(units) > 0xffff ? 2 : 1;
  return units;
}

const rangeOf = (text, { start, end }) => [unitsIn(text, start), unitsIn(text, end)];

// A citation may begin with its table's header, which its span leaves out.
function stillHolds(text, cited) {
  const [start, end] = rangeOf(text, cited.span);
  return end <= text.length && cited.text.endsWith(text.slice(start, end));
}

// `cited` is the passage, and `source` the sentence of it to mark.
export function Reader({ bank, id, cited, source = cited, onClose }) {
  const [{ document, problem }, setFound] = useState({});
  const [isWhole, setWhole] = useState(false);
  const mark = useRef();
  useEffect(() => {
    call(inBank(bank, "document", { id })).then(
      (document) => setFound({ document }),
      (error) => setFound({ problem: error.status === 404 ? "This document has been deleted." : error.message }),
    );
  }, []);
  useEffect(() => mark.current?.scrollIntoView({ block: "center" }), [document]);

  const text = document?.text ?? "";
  const isThere = document && cited && stillHolds(text, cited);
  const hasChanged = document && cited && (!isThere || document.time !== cited.time);
  const [start, end] = isThere ? rangeOf(text, source.span) : [0, 0];
  const [from, to] = isWhole ? [0, text.length] : [Math.max(0, start - NEARBY_CHARACTERS), end + NEARBY_CHARACTERS];
  return html`
    <${Dialog} title=${id} onClose=${onClose}>
      <div id="reader">
        <${Problem} text=${problem ?? (hasChanged && "This document has changed since it was cited.")} />
        ${isThere && html`<p class="muted">${placeOf(cited)}</p>`}
        ${cited && !isThere && (document || problem) && html`<p class="muted">What was cited:</p><blockquote dir="auto">${cited.text}</blockquote>`}
        <div id="reader-text" dir="auto" tabindex="0" role="region" aria-label="Its text">
          ${text.slice(from, start)}${isThere && html`<mark ref=${mark}>${text.slice(start, end)}</mark>`}${text.slice(end, to)}
        </div>
        ${(from > 0 || to < text.length) && html`<button class="quiet" onClick=${() => setWhole(true)}>Show all of it</button>`}
      </div>
    <//>`;
}

// One answer, with each claim's citations beside it.

import { markdown } from "./markdown.js";
import { Picture } from "./picture.js";
import { placeOf } from "./reader.js";
import { html, Problem, sentence } from "./ui.js";

// Stands after a claim while the text is read as Markdown.
const MARK = "\ue000";
const MARKED = / ?\ue000(\d+)\ue000/;
// A mark can't follow the end of a table's row or of a block of code without spoiling it.
const CLOSING = /(\s*(\||```)\s*)$/;

function withMarks(text, claims) {
  const characters = [...text.replaceAll(MARK, "\ufffd")]; // Spans count code points.
  const ends = [0, ...claims.map((claim) => claim.span.end)];
  const parts = claims.map((_, index) => characters.slice(ends[index], ends[index + 1]).join(""));
  const marked = parts.map((part, index) => {
    const closing = part.match(CLOSING)?.[0] ?? "";
    return `${part.slice(0, part.length - closing.length)} ${MARK}${index}${MARK}${closing}`;
  });
  return marked.join("") + characters.slice(ends.at(-1)).join("");
}

export function Answer({ turn, onRead }) {
  const { text, state, citations } = turn;
  // A native model names its passages, and not the sentence that each supports. So its whole answer is one claim.
  const whole = { span: { end: [...text].length }, sources: citations, unsupported: [] };
  const claims = turn.claims.length || state !== "done" || !text ? turn.claims : [whole];
  const Cite = (cited, source) => html`
    <button class="cite" title=${source.text} aria-label=${`Source ${citations.indexOf(cited) + 1}: ${cited.id}`}
      onClick=${() => onRead({ id: cited.id, cited, source })}>${citations.indexOf(cited) + 1}</button>`;

  function after({ sources, unsupported }) {
    if (unsupported.length) {
      return html`<span class="unsupported" title=${`No passage holds ${unsupported.join(", ")}`}>unsupported</span>`;
    }
    const firsts = sources.filter((source, index) => sources.findIndex((other) => other.number === source.number) === index);
    return firsts.map((source) => Cite(citations.find((cited) => cited.number === source.number), source));
  }
  const spell = (run) => run.split(MARKED).map((part, index) => (index % 2 ? after(claims[part]) : part));

  return html`
    <div class="answer ${state}" dir="auto">${markdown(withMarks(text, claims), spell)}</div>
    <${Problem} text=${turn.problem} />
    ${[...turn.notices, turn.note, state === "stopped" && "stopped"].filter(Boolean).map((note) => html`<p class="notice muted">${sentence(note)}</p>`)}
    <ol class="citations">
      ${citations.map((cited) => html`
        <li>
          <button class="link" onClick=${() => onRead({ id: cited.id, cited })}>${cited.id}</button> <span class="muted">${placeOf(cited)}</span>
          <blockquote dir="auto">${cited.text}</blockquote>
        </li>`)}
    </ol>
    ${turn.rounds.length > 0 && state !== "writing" && html`<${Picture} ...${turn} />`}`;
}

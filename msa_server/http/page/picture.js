// How an answer's passages were found: a row for each, from routing through reranking to the prompt.

import { duration, html, plural } from "./ui.js";

// Beside every passage that was cited, so many that weren't.
const RIVALS_SHOWN = 6;
// A title, and a candidate's fields for its rank and its score.
const RANKINGS = [["Routed", "routed_rank"], ["Second round", "second_rank"], ["Reranked", "reranked_rank", "logit"], ["In the end", "rank"]];
const STAGES = ["routing", "prefill", "decode"];

export function Picture({ rounds, candidates, citations, timings, usage }) {
  const columns = candidates.length ? rankingColumns(candidates) : layerColumns(rounds);
  const seen = candidates.length ? candidates : byWeight(rounds);
  const rivals = seen.filter(({ number }) => !citations.some((cited) => cited.number === number));
  const Row = ({ number, id }, place) => html`
    <tr class=${place ? "cited" : ""}>
      <th scope="row" title=${id}>${id} <span class="muted">#${number}</span></th>
      ${columns.map((column) => Cell(column.rankOf(number)))}
      <td>${place ? `source ${place}` : "no"}</td>
    </tr>`;
  return html`
    <details class="picture">
      <summary>How this was found</summary>
      <div class="scrolls" tabindex="0" role="group" aria-label="Each passage's rank at each stage">
        <table>
          <thead>
            <tr>
              <th scope="col">Passage</th>
              ${columns.map(({ title }) => html`<th scope="col">${title}</th>`)}
              <th scope="col">In the prompt</th>
            </tr>
          </thead>
          <tbody>
            ${citations.map((cited, index) => Row(cited, index + 1))}
            ${rivals.slice(0, RIVALS_SHOWN).map((rival) => Row(rival))}
          </tbody>
        </table>
      </div>
      <p class="muted">
        ${candidates.length
          ? "Each number is a rank. The router proposes passages, the reranker reads the best of them, and the model reads those that lead."
          : "Each number is a rank at one router layer. The model attends to them all, and names the passages that it wants to read."}
      </p>
      ${timings && html`<${Times} ...${{ rounds, timings, usage }} />`}
    </details>`;
}

// An adapted model's stages.
function rankingColumns(candidates) {
  return RANKINGS.filter(([, field]) => candidates.some((each) => each[field])).map(([title, field, score]) => ({
    title,
    rankOf(number) {
      const candidate = candidates.find((each) => each.number === number);
      return candidate?.[field] ? { rank: candidate[field], score: candidate[score] } : null;
    },
  }));
}

// A native model's router layers, round by round.
const layerColumns = (rounds) =>
  rounds.flatMap(({ selections }, round) =>
    selections.map(({ layer, hits }) => ({
      title: `Round ${round + 1}, layer ${layer}`,
      rankOf(number) {
        const index = hits.findIndex((hit) => hit.number === number);
        return index < 0 ? null : { rank: index + 1, score: hits[index].score };
      },
    })),
  );

function byWeight(rounds) {
  const passages = new Map();
  for (const { hits } of rounds.flatMap((round) => round.selections)) {
    hits.forEach(({ number, id }, rank) => passages.set(number, { number, id, weight: (passages.get(number)?.weight ?? 0) + 1 / (rank + 1) }));
  }
  return [...passages.values()].sort((a, b) => b.weight - a.weight);
}

// The darker, the better.
function Cell(found) {
  if (!found) return html`<td>–</td>`;
  const title = found.score == null ? null : `Its score was ${found.score.toPrecision(3)}`;
  return html`<td class="ranked" title=${title} style=${{ "--strength": `${Math.round(45 / found.rank ** 0.7)}%` }}>${found.rank}</td>`;
}

function Times({ rounds, timings, usage }) {
  const seconds = (stage) => rounds.reduce((sum, round) => sum + round.timings[`${stage}_seconds`], 0);
  return html`
    <div class="time">${STAGES.map((stage) => html`<span class=${stage} style=${{ flexGrow: 1000 * seconds(stage) }} />`)}</div>
    <p class="legend muted">
      ${STAGES.map((stage) => html`<span><i class=${stage} />${stage} ${duration(seconds(stage))}</span>`)}
      <span>${duration(timings.total_seconds)} in all, ${plural(usage.prompt_tokens, "token")} in and ${usage.completion_tokens} out</span>
    </p>`;
}

// Each round as a grid of passages by router layers, over a bar of where its time went.

import { byId, duration, element, plural } from "./dom.js";

const ROWS = 24;
const STAGES = ["routing", "prefill", "decode"];

// Takes an answer, or what has come of one.
export function showRouting({ rounds, citations, timings, usage }) {
  const cited = new Set(citations.map((citation) => citation.number));
  const longest = Math.max(...rounds.map((round) => STAGES.reduce((sum, stage) => sum + seconds(round, stage), 0)));
  byId("routing").hidden = false;
  byId("totals").textContent = timings
    ? `${duration(timings.total_seconds)} in all, first token after ${duration(timings.first_token_seconds)}, ` +
      `${plural(usage.prompt_tokens, "token")} in and ${usage.completion_tokens} out`
    : "";
  byId("rounds").replaceChildren(
    ...rounds.map((round, index) =>
      element(
        "figure",
        { className: "round" },
        element("figcaption", {}, `Round ${index + 1}`),
        ...grid(round.selections, cited),
        ...(round.timings ? timeBar(round, longest) : []),
      ),
    ),
  );
}

const seconds = (round, stage) => round.timings?.[`${stage}_seconds`] ?? 0;

function grid(selections, cited) {
  const passages = new Map();
  for (const { hits } of selections) {
    hits.forEach(({ number, id }, rank) => {
      passages.set(number, { number, id, weight: (passages.get(number)?.weight ?? 0) + 1 / (rank + 1) });
    });
  }
  if (!passages.size) return [element("p", { className: "muted" }, "Nothing was selected.")];

  const rows = [...passages.values()].sort((a, b) => cited.has(b.number) - cited.has(a.number) || b.weight - a.weight);
  const table = element(
    "table",
    { className: "grid" },
    element("tr", {}, element("th", {}, "rank at layer"), ...selections.map(({ layer }) => element("th", {}, `${layer}`))),
    ...rows.slice(0, ROWS).map(({ number, id }) =>
      element(
        "tr",
        { className: cited.has(number) ? "cited" : "" },
        element("th", { scope: "row", title: id }, `[${number}] ${id}`),
        ...selections.map((selection) => cell(selection, number)),
      ),
    ),
  );
  const rest = rows.length > ROWS ? [element("p", { className: "muted" }, `and ${rows.length - ROWS} more`)] : [];
  return [element("div", { className: "scrolls" }, table), ...rest];
}

// Shows the passage's rank at that layer: the darker, the better.
function cell({ layer, hits }, number) {
  const rank = hits.findIndex((hit) => hit.number === number);
  if (rank < 0) return element("td");
  const title = `Layer ${layer} ranked it ${rank + 1}, with a score of ${hits[rank].score.toPrecision(3)}`;
  const made = element("td", { className: rank ? "chosen" : "chosen best", title }, `${rank + 1}`);
  made.style.setProperty("--strength", `${rank ? Math.round(55 - (45 * rank) / hits.length) : 100}%`);
  return made;
}

function timeBar(round, longest) {
  const parts = STAGES.map((stage) => {
    const part = element("span", { className: stage });
    part.style.width = `${(100 * seconds(round, stage)) / longest}%`;
    return part;
  });
  const labels = STAGES.map((stage) =>
    element("span", {}, element("i", { className: stage }), `${stage} ${duration(seconds(round, stage))}`),
  );
  return [element("div", { className: "time" }, ...parts), element("div", { className: "legend" }, ...labels)];
}

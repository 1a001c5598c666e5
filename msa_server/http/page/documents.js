// A bank's documents: finding, choosing and deleting them.

import { call, inBank } from "./api.js";
import { parseFilter } from "./filters.js";
import { ActionDialog, html, once, plural, Problem, useEffect, useRef, useState } from "./ui.js";
import { Uploads } from "./uploads.js";

const PAGE = 100;
const LARGEST_PAGE = 1000;
const TYPING_MS = 250;
// Ids go in the URL, which a proxy may cut off at 8 KB.
const QUERY_CHARACTERS = 6000;

async function firstRows(bank, count, match, filter) {
  const rows = [];
  let after = 0;
  while (after !== null && rows.length < count) {
    const limit = Math.min(LARGEST_PAGE, count - rows.length);
    const page = await call(inBank(bank, "documents", { brief: true, limit, after, match, filter: JSON.stringify(filter) }));
    rows.push(...page.documents);
    after = page.next;
  }
  return { rows, hasMore: after !== null };
}

// When the bank changes, as many rows are read again as are shown, so that the reader's place is kept.
function useRows(name, bank, search) {
  const [found, setFound] = useState({ rows: [], hasMore: false, isStale: true });
  const latest = useRef(0);
  useEffect(() => {
    const turn = ++latest.current;
    const timer = setTimeout(async () => {
      let news;
      try {
        const filter = parseFilter(search.filter);
        news = bank ? await firstRows(name, search.count, search.match.trim(), filter) : { rows: [] };
      } catch (error) {
        news = { rows: [], problem: error.message };
      }
      if (turn === latest.current) setFound(news);
    }, search.match || search.filter ? TYPING_MS : 0);
    return () => clearTimeout(timer);
  }, [bank?.uuid, bank?.version, search]);
  return found;
}

async function deleteAll(bank, ids) {
  const left = ids.map((id) => ["id", id]);
  while (left.length) {
    const query = [left.shift()];
    while (left.length && `${new URLSearchParams([...query, left[0]])}`.length < QUERY_CHARACTERS) query.push(left.shift());
    await call(inBank(bank, "documents", query), { method: "DELETE" });
  }
}

export function Documents({ name, bank, refresh, mayWrite, onRead, onDrop }) {
  const [search, setSearch] = useState({ match: "", filter: "", count: PAGE });
  const [ticked, setTicked] = useState(new Set());
  const [doomed, setDoomed] = useState(null);
  const { rows, hasMore, problem, isStale } = useRows(name, bank, search);
  const list = useRef();
  // What a search has hidden is no longer chosen.
  const chosen = rows.map((row) => row.id).filter((id) => ticked.has(id));

  const typed = (field) => (event) => setSearch({ ...search, [field]: event.target.value, count: PAGE });
  const tick = (id) => setTicked(new Set(ticked.has(id) ? chosen.filter((other) => other !== id) : [...chosen, id]));
  async function remove() {
    await deleteAll(name, doomed).finally(refresh);
    setTicked(new Set(chosen.filter((id) => !doomed.includes(id))));
    // The button that had the focus is going.
    setTimeout(() => list.current?.focus({ preventScroll: true }));
  }

  const Row = ({ id, title, metadata }) => html`
    <li key=${id}>
      ${mayWrite && html`<input type="checkbox" aria-label=${`Select ${id}`} checked=${ticked.has(id)} onChange=${() => tick(id)} />`}
      <div>
        <button class="link" title=${id} onClick=${() => onRead({ id })}>${id}</button>
        <small>${[title, ...Object.entries(metadata).map(([key, value]) => `${key}=${spelled(value)}`)].filter(Boolean).join(" · ")}</small>
      </div>
      ${mayWrite && html`<button class="remove" aria-label=${`Delete ${id}`} onClick=${() => setDoomed([id])}>×</button>`}
    </li>`;

  return html`
    <section id="documents-card" class="card" aria-labelledby="documents-title">
      <h2 id="documents-title">Documents</h2>
      <p id="bank-size" class="muted">
        ${bank ? `${plural(bank.documents, "document")}, ${plural(bank.passages, "passage")}` : "This bank has nothing in it yet."}
      </p>
      ${mayWrite && html`<${Uploads} ...${{ name, bank, refresh, onDrop }} />`}
      <${Loading} bank=${bank} />
      <input type="search" aria-label="Search by name or title" placeholder="Search by name or title" onInput=${typed("match")} />
      <input type="search" aria-label="Filter by metadata" placeholder="Filter: team=ops, year>=2020" onInput=${typed("filter")} />
      <${Problem} text=${problem} />
      ${mayWrite && rows.length > 0 && html`
        <div class="bar">
          <label>
            <input type="checkbox" checked=${chosen.length === rows.length}
              onChange=${(event) => setTicked(new Set(event.target.checked ? rows.map((row) => row.id) : []))} />
            ${" "}Select all shown
          </label>
          <button class="quiet" disabled=${!chosen.length} onClick=${() => setDoomed(chosen)}>Delete ${chosen.length || ""} selected</button>
        </div>`}
      <ul id="documents" ref=${list} tabindex="-1" aria-label="Documents">${rows.map(Row)}</ul>
      ${bank?.documents > 0 && !rows.length && !problem && !isStale && html`<p class="muted" role="status">No document matches.</p>`}
      ${hasMore && html`<button class="quiet" onClick=${once(() => setSearch({ ...search, count: rows.length + PAGE }))}>Show more</button>`}
      ${doomed && html`
        <${ActionDialog} title=${`Delete ${doomed.length > 1 ? plural(doomed.length, "document") : doomed[0]}?`}
          action="Delete" onAct=${remove} onClose=${() => setDoomed(null)}>
          <p>From the bank “${name}”. This can't be undone.</p>
        <//>`}
    </section>`;
}

const spelled = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function Loading({ bank }) {
  if (!bank) return null;
  const work = bank.progress;
  const share = work ? work.done_tokens / work.total_tokens : undefined;
  const stage = work?.stage === "reindexing" ? "Reindexing" : "Encoding";
  const amount = work ? `${Math.floor(100 * share)}% of ${plural(work.total_tokens, "token")}` : plural(bank.pending_passages, "passage");
  return html`
    ${(work || bank.pending_passages > 0) && html`<label id="loading">${stage}: ${amount}<progress value=${share} /></label>`}
    <${Problem} text=${bank.problem || (bank.failed_passages ? `${plural(bank.failed_passages, "passage")} couldn't be encoded` : "")} />`;
}

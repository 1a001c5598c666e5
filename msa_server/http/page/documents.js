// The bank: its loading, its documents, and a reader for one of them.

import { call, inBank } from "./api.js";
import { byId, element, note, plural } from "./dom.js";

const STAGES = { encoding: "Encoding", reindexing: "Reindexing" };

// The bank and version that the list shows, and where its next page begins.
let listed = null;
let next = null;

export async function showBank(bank) {
  byId("bank-size").textContent = bank ? `${plural(bank.documents, "document")}, ${plural(bank.passages, "passage")}` : "";
  byId("bank-problem").textContent =
    bank?.problem || (bank?.failed_passages ? `${plural(bank.failed_passages, "passage")} couldn't be encoded` : "");
  showLoading(bank);

  const state = bank ? `${bank.uuid} ${bank.version} ${bank.documents}` : "";
  if (state !== listed) {
    byId("documents").replaceChildren(...(await page(bank ? 0 : null)));
    listed = state;
  }
}

// A span counts code points, and a JavaScript string counts UTF-16 units.
export async function read(bank, id, span) {
  const { text } = await call(inBank(`document?id=${encodeURIComponent(id)}`, bank)).catch((error) => ({
    text: error.message,
  }));
  const characters = span ? Array.from(text) : [];
  const part = (start, end) => characters.slice(start, end).join("");
  const cited = element("mark", {}, span ? part(span.start, span.end) : "");
  byId("reader-title").textContent = id;
  byId("reader-text").replaceChildren(...(span ? [part(0, span.start), cited, part(span.end)] : [text]));
  byId("reader").showModal();
  cited.scrollIntoView({ block: "center" });
}

function showLoading(bank) {
  const work = bank?.progress;
  byId("loading").hidden = !(work || bank?.pending_passages);
  if (work) {
    const share = work.done_tokens / work.total_tokens;
    byId("stage").textContent = `${STAGES[work.stage] ?? work.stage}: ${Math.floor(100 * share)}% of ${plural(work.total_tokens, "token")}`;
    byId("progress").value = share;
  } else if (bank) {
    byId("stage").textContent = `Encoding ${plural(bank.pending_passages, "passage")}`;
    byId("progress").removeAttribute("value");
  }
}

async function page(after) {
  const found = after === null ? { documents: [], next: null } : await call(inBank(`documents?ids_only=true&after=${after}`));
  next = found.next;
  byId("more").hidden = next === null;
  return found.documents.map(({ id }) =>
    element(
      "li",
      {},
      element("button", { className: "link", title: id, onclick: () => read(undefined, id) }, id),
      element("button", { className: "remove", title: "Delete", ariaLabel: `Delete ${id}`, onclick: () => remove(id) }, "×"),
    ),
  );
}

async function remove(id) {
  if (confirm(`Delete ${id}?`)) {
    await call(inBank(`documents?id=${encodeURIComponent(id)}`), { method: "DELETE" }).catch(report);
  }
}

function report(error) {
  byId("upload-report").replaceChildren(note(error.message, "problem"));
}

byId("more").onclick = () => page(next).then((items) => byId("documents").append(...items), report);

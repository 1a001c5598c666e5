// Sends one file to a bank, and overwrites nothing unless its sender says so.

import { call, inBank, upload } from "./api.js";
import { plural } from "./ui.js";

// These give many documents, whose ids aren't known before they are read.
const COLLECTIONS = /\.(jsonl?|ndjson|[ct]sv|tab|parquet|xl[st][xm]?|ods|mbox|gz)$/i;

// `choose` is told what would be overwritten, and gives "replace", "both" or "skip". Returns null for the last.
export async function sendFile(bank, name, file, choose, onProgress) {
  function send(as, query, prefix = "") {
    const form = new FormData();
    form.append("file", file, "file");
    form.append("name", as);
    form.append("id_prefix", prefix);
    return upload(inBank(bank, "files", { wait: false, ...query }), form, onProgress);
  }
  const isCollection = COLLECTIONS.test(name);
  const holds = (id) => call(inBank(bank, "document", { id })).then(() => true, (error) => (error.status === 404 ? false : Promise.reject(error)));

  const trial = isCollection || (await holds(name)) ? await send(name, { dry_run: true }) : null;
  const clash = trial && clashIn(trial, isCollection);
  const choice = clash ? await choose(clash) : "add";
  if (choice === "skip") return null;
  if (choice !== "both") return { name, ...(await send(name, { replace: choice === "replace" })) };

  for (let number = 2; ; number++) {
    const other = name.replace(/(\.[^./]+(\.gz)?)?$/i, ` (${number})$1`);
    // A row's own id doesn't change with its file's name.
    const prefix = isCollection ? `${other}/` : "";
    const isTaken = isCollection ? clashIn(await send(other, { dry_run: true }, prefix), true) : await holds(other);
    if (!isTaken) return { name: other, ...(await send(other, {}, prefix)) };
  }
}

function clashIn({ replaced, conflicts, deleted }, isCollection) {
  const count = replaced + conflicts.length + deleted.length;
  if (!count) return "";
  return isCollection ? `It would replace or remove ${plural(count, "document")} in this bank.` : "This bank has another document of that name.";
}

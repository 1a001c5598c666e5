// Sends dropped and chosen files to the bank.

import { bankName, call, inBank } from "./api.js";
import { byId, note, plural } from "./dom.js";

// Within the server's limits.
const BATCH_FILES = 500;
const BATCH_BYTES = 256 << 20;
const NOTES_SHOWN = 10;
// What is taken from a dropped folder. Source code and images are sent only when they are chosen one by one.
const KINDS = byId("files").dataset.kinds.split(" ");

// `files` are [id, File] pairs.
async function upload(files, skipped = 0) {
  const bank = bankName();
  const total = { added: 0, replaced: 0, unchanged: 0, deleted: 0 };
  const problems = [];
  const notices = [];
  byId("upload-report").replaceChildren(note(`Sending ${plural(files.length, "file")}…`));
  for (const body of batches(files)) {
    try {
      const outcome = await call(inBank("files?wait=false", bank), { method: "POST", body });
      const counts = { ...outcome, deleted: outcome.deleted.length };
      for (const kind in total) total[kind] += counts[kind];
      skipped += outcome.skipped.length;
      problems.push(...outcome.problems, ...outcome.conflicts.map((c) => `${c.held_by} already holds the id ${c.id}`));
      notices.push(...outcome.notices);
    } catch (error) {
      problems.push(error.message);
    }
  }
  const others = ["replaced", "unchanged", "deleted"].filter((kind) => total[kind]).map((kind) => `${total[kind]} ${kind}`);
  byId("upload-report").replaceChildren(
    note([`${plural(total.added, "document")} added`, ...others].join(", ")),
    ...(skipped ? [note(`Skipped ${plural(skipped, "file")}, empty or of other kinds`)] : []),
    ...some(problems, "problem"),
    ...some(notices),
  );
}

function some(texts, kind) {
  const more = texts.length > NOTES_SHOWN ? [`and ${texts.length - NOTES_SHOWN} more`] : [];
  return [...texts.slice(0, NOTES_SHOWN), ...more].map((text) => note(text, kind));
}

function* batches(files) {
  for (let at = 0; at < files.length; ) {
    const body = new FormData();
    for (let count = 0, bytes = 0; at < files.length && count < BATCH_FILES && bytes < BATCH_BYTES; count++) {
      const [id, file] = files[at++];
      body.append("file", file, id);
      bytes += file.size;
    }
    yield body;
  }
}

// A folder's files get the ids that `msa add` would give them.
async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((done, fail) => entry.file(done, fail))]];
  const reader = entry.createReader();
  const found = [];
  for (let children; (children = await new Promise((done, fail) => reader.readEntries(done, fail))).length; ) {
    const visible = children.filter((child) => !child.name.startsWith(".") && !child.name.startsWith("~$"));
    found.push(...(await Promise.all(visible.map(filesIn))).flat());
  }
  return found;
}

async function drop(items) {
  // They can be read only until the first await.
  const dropped = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const listed = dropped.map(([entry, file]) => (entry?.isDirectory ? filesIn(entry) : [[file.name, file]]));
  const files = (await Promise.all(listed)).flat().sort(([a], [b]) => a.localeCompare(b));
  const wanted = files.filter(([id]) => !id.includes("/") || KINDS.some((kind) => id.toLowerCase().endsWith(kind)));
  if (files.length) await upload(wanted, files.length - wanted.length);
}

byId("files").addEventListener("change", ({ target }) => {
  upload([...target.files].map((file) => [file.name, file]));
  target.value = "";
});

// Anywhere on the page, or a near miss would open the file in its place.
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", kind === "dragover");
    if (kind === "drop") {
      drop(event.dataTransfer.items).catch((error) => byId("upload-report").replaceChildren(note(error.message, "problem")));
    }
  });
}

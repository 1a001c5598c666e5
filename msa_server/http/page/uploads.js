// The place to drop files, and each file's progress and warnings.

import { droppedFiles } from "./dropping.js";
import { sendFile } from "./sending.js";
import { Dialog, html, plural, sentence, useEffect, useRef, useState } from "./ui.js";

// Of the files that are waiting, or went in without a warning, so many are listed.
const QUIET_SHOWN = 8;
const NOTES_SHOWN = 10;

// One queue for the page: files go on to their own bank after another has been opened.
let queue = Promise.resolve();

export function Uploads({ name, bank, refresh, onDrop }) {
  const [entries, setEntries] = useState([]);
  const [question, setQuestion] = useState(null);
  const [isOver, setOver] = useState(false);
  const asking = useRef({ isShown: true });

  function add(files, skipped = 0) {
    const added = files.map(([name, file]) => ({ name, file, state: "Waiting", notes: [] }));
    const skips = skipped ? [{ name: plural(skipped, "file"), state: "Skipped: of other kinds", isOver: true, notes: [] }] : [];
    const batch = { forAll: null, isOfSeveral: added.length > 1 };
    setEntries((shown) => [...shown.filter((entry) => !entry.isOver), ...added, ...skips]);
    for (const entry of added) queue = queue.then(() => send(entry, batch));
  }

  async function send(entry, batch) {
    const update = (news) => Object.assign(entry, news) && setEntries((shown) => [...shown]);
    const choose = (clash) =>
      batch.forAll ??
      (asking.current.isShown
        ? new Promise((answer) => setQuestion((asking.current.open = { name: entry.name, clash, batch, answer })))
        : "skip");
    const onProgress = (share) => update(share < 1 ? { state: "Sending", share } : { state: "Reading", share: undefined });
    try {
      update({ state: "Sending", isActive: true });
      const outcome = await sendFile(name, entry.name, entry.file, choose, onProgress);
      update(outcome ? described(outcome) : { state: "Skipped" });
    } catch (error) {
      update({ state: "Failed", problems: [error.message] });
    }
    update({ isActive: false, isOver: true });
    await refresh();
  }

  useEffect(() => {
    // Anywhere on the page, or a near miss would open the file in its place.
    function onDrag(event) {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      setOver(event.type === "dragover");
      if (event.type !== "drop") return;
      onDrop();
      droppedFiles(event.dataTransfer.items).then(
        ({ files, skipped }) => add(files, skipped),
        (error) => setEntries([{ name: "The folder", state: "Failed", isOver: true, problems: [error.message], notes: [] }]),
      );
    }
    const leaving = new AbortController();
    for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, onDrag, { signal: leaving.signal });
    return () => {
      leaving.abort();
      asking.current.isShown = false;
      asking.current.open?.answer("skip");
    };
  }, []);

  function onChosen({ target }) {
    add([...target.files].map((file) => [file.name, file]));
    target.value = "";
  }
  const isQuiet = (entry) => !entry.isActive && !entry.problems?.length && !entry.notes.length;
  const unlisted = new Set(entries.filter(isQuiet).slice(QUIET_SHOWN));
  return html`
    <label id="drop" class=${isOver ? "over" : ""}>
      <input id="files" type="file" multiple onChange=${onChosen} />
      <strong>Drop files or folders here</strong>
      <span class="muted">or choose: PDF, Office, text, web pages, mail, tables</span>
    </label>
    <div id="upload-report" aria-live="polite">
      ${entries.length > 1 && html`<p class="muted">${entries.filter((entry) => entry.isOver).length} of ${entries.length} done</p>`}
      <ul>${entries.filter((entry) => !unlisted.has(entry)).map((entry) => html`<${Entry} ...${entry} bank=${bank} />`)}</ul>
    </div>
    ${question && html`<${Clash} key=${question.name} ...${question} onClose=${() => setQuestion((open) => (open === question ? null : open))} />`}`;
}

function described({ name, added, replaced, unchanged, deleted, skipped, conflicts, problems, notices, version }) {
  const counts = Object.entries({ added, replaced, unchanged, deleted: deleted.length }).filter(([, count]) => count);
  const told = counts.map(([what, count], index) => `${index ? count : plural(count, "document")} ${what}`).join(", ");
  const held = conflicts.map((conflict) => `${conflict.held_by} already holds the id ${conflict.id}`);
  return { name, version, state: told || (skipped.length ? "Skipped" : "Empty"), problems: [...problems, ...held], notes: notices };
}

function Entry({ name, state, share, isActive, version, problems = [], notes, bank }) {
  const isEncoding = version > (bank?.visible_version ?? 0) && (!bank || bank.pending_passages > 0);
  const some = (texts) => [...texts.slice(0, NOTES_SHOWN), ...(texts[NOTES_SHOWN] ? [`and ${texts.length - NOTES_SHOWN} more`] : [])];
  return html`
    <li>
      <div class="bar"><span class="name">${name}</span> <span class="muted">${state}${isEncoding && ", encoding"}</span></div>
      ${isActive && html`<progress aria-label=${name} value=${share} />`}
      ${some(problems).map((text) => html`<p class="problem">${text}</p>`)}
      ${some(notes).map((text) => html`<p class="muted">${text}</p>`)}
    </li>`;
}

function Clash({ name, clash, batch, answer, onClose }) {
  const forAll = useRef();
  const Choice = (choice, label) => html`
    <button class=${choice === "both" ? "" : "quiet"} onClick=${() => {
      if (forAll.current?.checked) batch.forAll = choice;
      onClose();
      answer(choice);
    }}>${label}</button>`;
  return html`
    <${Dialog} title=${`${name} is already here`} onClose=${() => (onClose(), answer("skip"))}>
      <p>${sentence(clash)}</p>
      ${batch.isOfSeveral && html`<label><input type="checkbox" ref=${forAll} /> Do the same for the other files</label>`}
      <div class="actions">${Choice("skip", "Skip")} ${Choice("replace", "Replace")} ${Choice("both", "Keep both")}</div>
    <//>`;
}

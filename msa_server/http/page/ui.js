// What every part of the page uses. Strings only ever become text nodes, so no document is markup.

import { useEffect, useRef, useState } from "./lib/hooks.js";
import htm from "./lib/htm.js";
import { h } from "./lib/preact.js";

export { useEffect, useLayoutEffect, useRef, useState } from "./lib/hooks.js";

export const html = htm.bind(h);

export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

// A click handler that takes a double click for one.
export const once = (action) => (event) => event.detail > 1 || action(event);

export const Problem = ({ text }) => text && html`<p class="problem" role="alert">${sentence(text)}</p>`;

// Runs `refresh` now and again after each rest, while the tab can be seen.
export function usePolling(refresh, milliseconds, dependencies) {
  useEffect(() => {
    let isWanted = true;
    (async () => {
      while (isWanted) {
        if (!document.hidden) await refresh();
        await sleep(milliseconds);
      }
    })();
    return () => (isWanted = false);
  }, dependencies);
}

export function Dialog({ title, onClose, children }) {
  const dialog = useRef();
  useEffect(() => dialog.current.showModal(), []);
  return html`
    <dialog ref=${dialog} aria-label=${title} onClose=${onClose}>
      <div class="bar">
        <h2>${title}</h2>
        <button class="quiet" onClick=${() => dialog.current.close()}>Close</button>
      </div>
      ${children}
    </dialog>`;
}

// A dialog that does one thing, once, and stays open to say why if it can't.
export function ActionDialog({ title, action, onAct, onClose, children }) {
  const [problem, setProblem] = useState("");
  const isBusy = useRef(false);
  async function submit(event) {
    event.preventDefault();
    if (isBusy.current) return;
    isBusy.current = true;
    try {
      await onAct(new FormData(event.target));
      event.target.closest("dialog").close();
    } catch (error) {
      setProblem(error.message);
    }
    isBusy.current = false;
  }
  return html`
    <${Dialog} title=${title} onClose=${onClose}>
      <form onSubmit=${submit}>
        ${children}
        <${Problem} text=${problem} />
        <div class="actions"><button>${action}</button></div>
      </form>
    <//>`;
}

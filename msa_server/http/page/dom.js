// Elements are built only here, and strings only ever become text nodes. So no document is markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

export const note = (text, className = "") => element("li", { className }, text);

export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

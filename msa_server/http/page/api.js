// The REST API. Addresses are relative, so the page also works under a proxy's prefix.

import { byId } from "./dom.js";

export const bankName = () => byId("bank").value.trim() || "default";

export const inBank = (path, bank = bankName()) => `banks/${encodeURIComponent(bank)}/${path}`;

export async function call(path, options) {
  return (await send(path, options)).json();
}

// Yields each server-sent event as [name, data].
export async function* events(path, options) {
  const reader = (await send(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const blocks = (unread + piece.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = block.match(/^event: (.*)\ndata: (.*)$/);
      if (name === "error") throw new Error(JSON.parse(data).error.message);
      yield [name, JSON.parse(data)];
    }
  }
}

async function send(path, { json, ...options } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (json) {
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
    headers["content-type"] = "application/json";
  }
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("the server can't be reached");
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message ?? `the server said ${response.status}`;
  if (response.status === 401) {
    byId("sign-in").hidden = false;
    byId("key-problem").textContent = key ? message : "";
  }
  throw Object.assign(new Error(message), { status: response.status });
}

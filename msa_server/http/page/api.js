// The REST API. Addresses are relative, so the page also works under a proxy's prefix.

import { sleep } from "./ui.js";

const UNREACHABLE = "the server can't be reached";
// A call that the server asks to wait longer than this fails instead.
const PATIENCE_SECONDS = 10;
const ATTEMPTS = 5;

export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (secret) => (secret ? sessionStorage.setItem("key", secret) : sessionStorage.removeItem("key")),
};

export const inBank = (bank, path = "", query = []) =>
  `banks/${encodeURIComponent(bank)}${path && "/"}${path}?${new URLSearchParams(query)}`;

export async function call(path, options) {
  const response = await patiently(() => send(path, options));
  return response.status === 204 ? null : response.json();
}

// Yields each server-sent event as [name, data].
export async function* events(path, options) {
  const response = await patiently(() => send(path, options));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read().catch(unreachable)).done; ) {
    const blocks = (unread + piece.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = block.match(/^event: (.*)\ndata: (.*)$/);
      if (name === "error") throw new Error(JSON.parse(data).error.message);
      yield [name, JSON.parse(data)];
    }
  }
}

// Only XMLHttpRequest tells how much of a body has gone.
export function upload(path, form, onProgress) {
  const attempt = () =>
    new Promise((done, fail) => {
      const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
      request.open("POST", `v1/${path}`);
      for (const [name, value] of Object.entries(credentials())) request.setRequestHeader(name, value);
      request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
      request.onerror = () => fail(new Error(UNREACHABLE));
      request.onload = () =>
        request.status === 200
          ? done(request.response)
          : fail(refusal(request.status, request.response, request.getResponseHeader("retry-after")));
      request.send(form);
    });
  return patiently(attempt);
}

async function send(path, { json, ...options } = {}) {
  const headers = credentials();
  if (json) {
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
    headers["content-type"] = "application/json";
  }
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  throw refusal(response.status, await response.json().catch(() => null), response.headers.get("retry-after"));
}

// Waits out a key's rate, or an overload, if that is brief.
async function patiently(attempt) {
  for (let left = ATTEMPTS - 1; ; left--) {
    try {
      return await attempt();
    } catch (error) {
      if (!left || !(error.retrySeconds <= PATIENCE_SECONDS)) throw error;
      await sleep(1000 * error.retrySeconds);
    }
  }
}

const credentials = () => (key.get() ? { authorization: `Bearer ${key.get()}` } : {});

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

function refusal(status, body, retryAfter) {
  const error = new Error(body?.error?.message ?? `the server said ${status}`);
  return Object.assign(error, { status, retrySeconds: retryAfter ? Number(retryAfter) : undefined });
}

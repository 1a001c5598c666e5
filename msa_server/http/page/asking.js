// A question, and its answer as it streams in.

import { bankName, events, inBank } from "./api.js";
import { showClaims } from "./claims.js";
import { read } from "./documents.js";
import { byId, element, note } from "./dom.js";
import { showRouting } from "./rounds.js";

let asking = null;

async function ask(question, signal) {
  const bank = bankName();
  const sofar = { rounds: [], citations: [] };
  for await (const [name, data] of events(inBank("ask"), { json: { question, stream: true, explain: true }, signal })) {
    if (name === "text") byId("answer").append(data.text);
    if (name === "notice") byId("notices").append(note(data.text));
    if (name === "citation") byId("citations").append(citation(bank, data));
    if (name === "round" || name === "citation") {
      sofar[`${name}s`].push(data);
      showRouting(sofar);
    }
    if (name === "answer") {
      showClaims(data);
      if (data.finish_note) byId("notices").append(note(data.finish_note));
      return showRouting(data);
    }
  }
  throw new Error("the answer broke off");
}

function citation(bank, { id, number, page, slide, sheet, headings, span, text }) {
  const places = [page && `page ${page}`, slide && `slide ${slide}`, sheet && `sheet ${sheet}`, headings.join(" › ")];
  const source = element("button", { className: "link", onclick: () => read(bank, id, span) }, id);
  return element(
    "li",
    {},
    element("div", { className: "source" }, `[${number}] `, source, ...places.filter(Boolean).map((place) => `, ${place}`)),
    element("blockquote", { className: "passage", dir: "auto" }, text),
  );
}

function setBusy(busy) {
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  byId("answer").ariaBusy = busy;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  asking?.abort();
  const own = (asking = new AbortController());
  for (const id of ["answer", "notices", "citations"]) byId(id).replaceChildren();
  byId("routing").hidden = true;
  setBusy(true);
  try {
    await ask(byId("question").value, own.signal);
  } catch (error) {
    if (own === asking) byId("notices").append(own.signal.aborted ? note("stopped") : note(error.message, "problem"));
  }
  if (own === asking) setBusy(false);
});

byId("stop").onclick = () => asking.abort();

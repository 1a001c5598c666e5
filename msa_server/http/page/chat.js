// A conversation with one bank.

import { Answer } from "./answer.js";
import { events, inBank } from "./api.js";
import { forgetChat, keepChat, keptChats, newChat } from "./chats.js";
import { html, once, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

const EXCHANGES_SENT = 8;
const TITLE_CHARACTERS = 40;
// A reader who is within so many pixels of the end is following the answer.
const FOLLOWING_PIXELS = 80;

// Yields the turn each time that it has grown.
async function* answering(bank, question, earlier, signal) {
  const history = earlier
    .filter((turn) => turn.text)
    .slice(-EXCHANGES_SENT)
    .flatMap((turn) => [{ role: "user", content: turn.question }, { role: "assistant", content: turn.text }]);
  const turn = { question, state: "writing", text: "", citations: [], claims: [], notices: [], rounds: [], candidates: [] };
  yield turn;
  try {
    const json = { question, history, stream: true, explain: true };
    for await (const [name, data] of events(inBank(bank, "ask"), { json, signal })) {
      if (name === "text") turn.text += data.text;
      if (name === "notice") turn.notices.push(data.text);
      if (name === "citation" || name === "round") turn[`${name}s`].push(data);
      if (name === "answer") {
        const { claims, rounds, candidates, timings, usage, finish_note: note } = data;
        return yield { ...turn, claims, rounds, candidates, timings, usage, note, state: "done" };
      }
      yield turn;
    }
    throw new Error("the answer broke off");
  } catch (error) {
    yield signal.aborted ? { ...turn, state: "stopped" } : { ...turn, state: "failed", problem: error.message };
  }
}

// A reload comes back to the chat that this tab had open, even a new one.
function openingChat(owner, bank) {
  const kept = keptChats(owner, bank);
  const id = Number(sessionStorage.getItem(`open/${bank}`));
  return (id ? kept.find((chat) => chat.id === id) : kept[0]) ?? newChat();
}

export function Chat({ owner, bank, isEmpty, onRead }) {
  const [kept, setKept] = useState(() => keptChats(owner, bank));
  const [chat, setChat] = useState(() => openingChat(owner, bank));
  const asking = useRef(null);
  const box = useRef();
  const log = useRef();
  const isFollowing = useRef(true);
  const isBusy = chat.turns.at(-1)?.state === "writing";

  useEffect(() => () => asking.current?.abort(), []);
  useEffect(() => sessionStorage.setItem(`open/${bank}`, chat.id), [chat.id]);
  useLayoutEffect(() => {
    if (isFollowing.current) log.current.scrollTop = log.current.scrollHeight;
  }, [chat]);

  async function ask(question, earlier) {
    if (asking.current) return;
    const own = (asking.current = new AbortController());
    const keep = (turn) => keepChat(owner, bank, { id: chat.id, turns: [...earlier, turn] });
    isFollowing.current = true;
    let last;
    for await (const turn of answering(bank, question, earlier, own.signal)) {
      // So that a reload meanwhile loses only the answer.
      if (!last) keep({ ...turn, state: "stopped" });
      last = turn;
      setChat((open) => (open.id === chat.id ? { ...open, turns: [...earlier, { ...turn }] } : open));
    }
    // A chat that has been deleted meanwhile stays so.
    if (keptChats(owner, bank).some((each) => each.id === chat.id)) keep(last);
    setKept(keptChats(owner, bank));
    if (asking.current === own) asking.current = null;
  }

  function submit(event) {
    event.preventDefault();
    const question = box.current.value.trim();
    if (!question || asking.current) return;
    box.current.value = "";
    ask(question, chat.turns);
  }
  function open(other) {
    asking.current?.abort();
    asking.current = null;
    setChat(other);
    setKept(keptChats(owner, bank));
  }
  const thenType = (action) => once(() => (action(), box.current.focus()));
  const retry = thenType(() => ask(chat.turns.at(-1).question, chat.turns.slice(0, -1)));
  const titleOf = (each) => [...(each.turns[0]?.question ?? "New chat")].slice(0, TITLE_CHARACTERS).join("");
  const chats = [chat, ...kept.filter((each) => each.id !== chat.id)].sort((a, b) => b.id - a.id);

  return html`
    <section id="chat" class="card" aria-label="Chat">
      <div class="bar">
        <select aria-label="Conversation" value=${chat.id} onChange=${(event) => open(chats[event.target.selectedIndex])}>
          ${chats.map((each) => html`<option key=${each.id} value=${each.id}>${titleOf(each)}</option>`)}
        </select>
        <button class="quiet" onClick=${thenType(() => open(newChat()))}>New chat</button>
        <button class="quiet" disabled=${!chat.turns.length}
          onClick=${thenType(() => (forgetChat(owner, bank, chat), open(newChat())))}>Delete chat</button>
      </div>
      <div id="turns" ref=${log} role="log" aria-label="Messages" aria-busy=${isBusy} tabindex="0"
        onScroll=${({ target }) => (isFollowing.current = target.scrollHeight - target.scrollTop - target.clientHeight < FOLLOWING_PIXELS)}>
        ${!chat.turns.length && html`<p class="hint muted">${isEmpty ? "Add some documents, and then ask about them." : "Ask about this bank's documents."}</p>`}
        ${chat.turns.map((turn, index) => html`
          <article key=${`${chat.id}/${index}`} class="turn">
            <p class="question" dir="auto">${turn.question}</p>
            <${Answer} turn=${turn} onRead=${onRead} />
          </article>`)}
        ${chat.turns.length > 0 && !isBusy && html`<button class="quiet" onClick=${retry}>Retry</button>`}
      </div>
      <form id="ask" onSubmit=${submit}>
        <textarea ref=${box} rows="1" dir="auto" aria-label="Question" placeholder="Ask a question" autofocus
          onKeyDown=${(event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && submit(event)} />
        ${isBusy && html`<button type="button" class="quiet" onClick=${thenType(() => asking.current.abort())}>Stop</button>`}
        <button aria-disabled=${isBusy}>Ask</button>
      </form>
    </section>`;
}

// The whole page: who is signed in, which bank is open, and how the server is.

import { call, key } from "./api.js";
import { BankMenu, bankInUrl, isBankName, may, NAME_RULE, usualBank } from "./banks.js";
import { Chat } from "./chat.js";
import { forgetChats } from "./chats.js";
import { Cluster } from "./cluster.js";
import { Documents } from "./documents.js";
import { render } from "./lib/preact.js";
import { Reader } from "./reader.js";
import { SignIn } from "./sign_in.js";
import { html, Problem, useEffect, usePolling, useRef, useState } from "./ui.js";

const POLL_MS = 700;

// Asks only what costs a key's rate nothing.
function useServer() {
  const [server, setServer] = useState({ state: "connecting" });
  const latest = useRef(0);
  async function refresh() {
    const turn = ++latest.current;
    const update = (news) => turn === latest.current && setServer(news);
    try {
      const [caller, { banks }] = await Promise.all([call("caller"), call("banks")]);
      update({ state: caller.ready ? "ready" : "not ready", caller, banks });
    } catch (error) {
      if (error.status === 401) update({ state: "needs a key", problem: key.get() && error.message });
      else update((known) => ({ ...known, state: "unreachable", problem: error.message }));
    }
  }
  const isLocked = server.state === "needs a key";
  usePolling(async () => isLocked || refresh(), POLL_MS, [isLocked]);
  return [server, refresh];
}

function App() {
  const [{ state, caller, banks, problem }, refresh] = useServer();
  const [chosen, setChosen] = useState(bankInUrl());
  const name = chosen || (caller && usualBank(caller, banks));
  useEffect(() => addEventListener("popstate", () => setChosen(bankInUrl())), []);
  useEffect(() => {
    if (name && !chosen) choose(name, "replaceState");
  }, [name, chosen]);

  function choose(bank, how = "pushState") {
    history[how](null, "", bank ? `?${new URLSearchParams({ bank })}` : location.pathname);
    setChosen(bank);
  }
  function signIn(secret) {
    key.set(secret);
    return refresh();
  }
  async function signOut() {
    forgetChats(caller.key);
    await signIn("");
    choose("");
  }

  return html`
    <header>
      <h1>msa-server</h1>
      <span id="model" class="muted">${caller?.model}</span>
      <span id="health" class="badge ${state === "ready" ? "good" : "bad"}" role="status">${state}</span>
      ${caller && html`<${BankMenu} ...${{ caller, banks, name, choose, refresh }} />`}
      ${caller?.key && html`<button class="quiet" onClick=${signOut}>Sign out</button>`}
    </header>
    <main>
      ${state === "needs a key" ? html`<${SignIn} problem=${problem} onKey=${signIn} />` : html`<${Problem} text=${problem} />`}
      ${caller && html`<${Workspace} key=${`${caller.key}/${name}`} ...${{ caller, banks, name, refresh }} />`}
      ${caller && may(caller, "admin", "*") && html`<${Cluster} isPolled=${!caller.rate} isReached=${state !== "unreachable"} />`}
    </main>`;
}

// Made anew for each bank, so that nothing of one is ever shown, or sent, under another's name.
function Workspace({ caller, banks, name, refresh }) {
  const [reading, setReading] = useState(null);
  const [tab, setTab] = useState("chat");
  if (!isBankName(name)) return html`<${Problem} text=${`“${name}” can't name a bank. ${NAME_RULE}`} />`;
  if (!may(caller, "read", name)) return html`<${Problem} text=${`This key can't open the bank “${name}”.`} />`;

  const bank = banks.find((each) => each.name === name);
  const Tab = (id, label) => html`<button class="quiet" aria-pressed=${tab === id} onClick=${() => setTab(id)}>${label}</button>`;
  return html`
    <nav id="tabs" aria-label="Parts of the page">${Tab("chat", "Chat")} ${Tab("documents", "Documents")}</nav>
    <div id="workspace" data-tab=${tab}>
      <${Documents} ...${{ name, bank, refresh }} mayWrite=${may(caller, "write", name)} onRead=${setReading} onDrop=${() => setTab("documents")} />
      <${Chat} owner=${caller.key} bank=${name} isEmpty=${!bank?.documents} onRead=${setReading} />
    </div>
    ${reading && html`<${Reader} bank=${name} ...${reading} onClose=${() => setReading(null)} />`}`;
}

render(html`<${App} />`, document.getElementById("app"));

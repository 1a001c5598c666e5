// Chooses, makes and deletes banks.

import { call, inBank } from "./api.js";
import { forgetChats } from "./chats.js";
import { ActionDialog, html, plural, useState } from "./ui.js";

const SCOPES = ["read", "write", "admin"];

export const NAME_RULE = "A name has up to 64 letters, digits, dots, dashes and underscores, and begins with a letter or a digit.";

export const isBankName = (name) => /^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$/.test(name);

export const bankInUrl = () => new URLSearchParams(location.search).get("bank") ?? "";

export const may = (caller, scope, bank) =>
  caller.grants.some((grant) => [bank, "*"].includes(grant.bank) && SCOPES.indexOf(grant.scope) >= SCOPES.indexOf(scope));

// The server's own bank, or else the first that the key can open.
export const usualBank = (caller, banks) =>
  may(caller, "read", caller.default_bank) ? caller.default_bank : (banks[0]?.name ?? caller.grants[0].bank);

export function BankMenu({ caller, banks, name, choose, refresh }) {
  const [dialog, setDialog] = useState(null);
  const bank = banks.find((each) => each.name === name);
  const granted = caller.grants.map((grant) => grant.bank).filter(isBankName);
  const names = [...new Set([name, usualBank(caller, banks), ...banks.map((each) => each.name), ...granted])].sort();
  const close = () => setDialog(null);

  async function create(form) {
    const wanted = form.get("name").trim();
    if (!isBankName(wanted)) throw new Error(NAME_RULE);
    if (banks.some((each) => each.name === wanted)) throw new Error(`There is already a bank “${wanted}”.`);
    await call("banks", { json: { name: wanted } });
    await refresh();
    choose(wanted);
  }
  async function remove() {
    await call(inBank(dialog.name, "", { force: true }), { method: "DELETE" });
    forgetChats(caller.key, dialog.name);
    await refresh();
    choose("");
  }

  return html`
    <div id="bank-menu">
      <label for="bank" class="muted">Bank</label>
      <select id="bank" value=${name} onChange=${(event) => choose(event.target.value)}>
        ${names.map((each) => html`<option key=${each} value=${each}>${each}</option>`)}
      </select>
      ${may(caller, "write", "*") && html`<button class="quiet" onClick=${() => setDialog("new")}>New bank</button>`}
      ${bank && may(caller, "admin", name) && html`<button class="quiet" onClick=${() => setDialog(bank)}>Delete bank</button>`}
    </div>
    ${dialog === "new" && html`
      <${ActionDialog} title="New bank" action="Create" onAct=${create} onClose=${close}>
        <label>Name <input name="name" spellcheck=${false} autocapitalize="off" required autofocus /></label>
      <//>`}
    ${dialog?.name && html`
      <${ActionDialog} title=${`Delete the bank “${dialog.name}”?`} action="Delete" onAct=${remove} onClose=${close}>
        <p>It has ${plural(dialog.documents, "document")}. This can't be undone.</p>
      <//>`}`;
}

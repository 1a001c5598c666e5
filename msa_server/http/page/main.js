// Wires the parts together, and keeps the bank and the cluster up to date.

import { bankName, call } from "./api.js";
import "./asking.js";
import { showCluster, showHealth } from "./cluster.js";
import { showBank } from "./documents.js";
import { byId, element } from "./dom.js";
import "./uploading.js";

const BANK_MS = 500;
const CLUSTER_MS = 2000;

async function refreshBank() {
  const { banks } = await call("banks");
  const names = banks.map((bank) => bank.name);
  // Replacing the options would close the list while somebody chooses from it.
  if (names.join() !== [...byId("banks").options].map((option) => option.value).join()) {
    byId("banks").replaceChildren(...names.map((value) => element("option", { value })));
  }
  await showBank(banks.find((bank) => bank.name === bankName()));
}

async function poll(refresh, milliseconds) {
  try {
    if (!document.hidden && byId("sign-in").hidden) await refresh();
  } catch (error) {
    if (error.status !== 429) showHealth(error.status === 401 ? "needs a key" : error.message, false);
  }
  setTimeout(poll, milliseconds, refresh, milliseconds);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
});

poll(refreshBank, BANK_MS);
poll(async () => showCluster(await call("status")), CLUSTER_MS);

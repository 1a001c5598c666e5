// The nodes with their pools, and the shards.

import { call } from "./api.js";
import { html, plural, Problem, usePolling, useState } from "./ui.js";

const POLL_MS = 2000;
const HEADINGS = ["Node", "Address", "Device", "Requests", "Holds", "State"];

// A status counts towards a key's rate, so with such a key it isn't polled, and is read only when asked for.
export function Cluster({ isPolled, isReached }) {
  const [{ status, problem }, setFound] = useState({});
  const refresh = () =>
    call("status").then(
      (status) => setFound({ status }),
      (error) => setFound(({ status }) => ({ status, problem: error.message })),
    );
  usePolling(async () => isPolled && refresh(), POLL_MS, [isPolled]);
  const isKnown = isReached && !problem;

  return html`
    <section id="cluster" class="card" aria-labelledby="cluster-title">
      <div class="bar">
        <h2 id="cluster-title">Cluster</h2>
        ${!isPolled && html`<button class="quiet" onClick=${refresh}>Read its state</button>`}
      </div>
      ${isReached && [problem, ...(status?.warnings ?? [])].map((text) => html`<${Problem} text=${text} />`)}
      ${status && html`
        <div class="scrolls" tabindex="0" role="group" aria-label="Nodes">
          <table id="nodes">
            <thead><tr>${HEADINGS.map((heading) => html`<th scope="col">${heading}</th>`)}</tr></thead>
            <tbody>${status.nodes.map((node) => html`<${Node} node=${node} isKnown=${isKnown} />`)}</tbody>
          </table>
        </div>
        <div id="shards">${status.shards.map((shard) => html`<${Shard} ...${shard} isKnown=${isKnown} />`)}</div>`}
    </section>`;
}

function Node({ node, isKnown }) {
  const hasEngine = isKnown && node.stats.steps !== undefined;
  return html`
    <tr>
      <td>${node.role || "unknown"}</td>
      <td>${node.address}</td>
      <td>${node.device}</td>
      <td>${hasEngine && `${node.requests_running} running, ${node.requests_waiting} waiting`}</td>
      <td>${isKnown && node.healthy && holdings(node)}</td>
      <td class=${isKnown ? (node.healthy ? "good" : "bad") : "muted"}>${isKnown ? node.problem || "healthy" : "unknown"}</td>
    </tr>`;
}

function Shard({ shard, state, chunks, healthy_replicas: replicas, isKnown }) {
  const told = isKnown ? `${state}, ${plural(chunks, "chunk")}, ${plural(replicas, "replica")} up` : "unknown";
  return html`<span class="badge ${replicas || state === "drained" ? "" : "bad"}">Shard ${shard}: ${told}</span>`;
}

function holdings({ role, shard, chunks, kv_blocks_in_use: used, kv_blocks_total: total }) {
  if (role === "gateway") return "";
  if (role === "memory") return `shard ${shard}, ${plural(chunks, "chunk")}`;
  return html`<label><progress max=${total || 1} value=${used} /> ${used.toLocaleString()} of ${plural(total, "KV block")}</label>`;
}

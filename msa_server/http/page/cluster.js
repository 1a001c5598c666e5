// The nodes with their pools, and the shards.

import { byId, element, plural, row } from "./dom.js";

const megabytes = (bytes) => Math.round(bytes / 1e6).toLocaleString();

export function showHealth(text, good) {
  Object.assign(byId("health"), { textContent: text, className: `badge ${good ? "good" : "bad"}` });
}

export function showCluster({ ready, model, nodes, shards }) {
  byId("model").textContent = model;
  showHealth(ready ? "ready" : "not ready", ready);
  // Only an admin's key is told of them.
  byId("cluster").hidden = !nodes.length;
  byId("nodes").replaceChildren(
    row("th", ["node", "address", "device", "requests", "holds", "state"]),
    ...nodes.map((node) =>
      row("td", [
        node.role || "unknown",
        node.address,
        node.device,
        node.stats.steps === undefined ? "" : `${node.requests_running} running, ${node.requests_waiting} waiting`,
        holdings(node),
        element("span", { className: node.healthy ? "good" : "bad" }, node.problem || "healthy"),
      ]),
    ),
  );
  byId("shards").replaceChildren(
    ...shards.map(({ shard, state, chunks, healthy_replicas: replicas }) =>
      element(
        "span",
        { className: `badge ${replicas || state === "drained" ? "" : "bad"}` },
        `Shard ${shard}: ${state}, ${plural(chunks, "chunk")}, ${plural(replicas, "replica")} up`,
      ),
    ),
  );
}

function holdings({ role, healthy, shard, chunks, stats, kv_blocks_in_use: used, kv_blocks_total: total }) {
  if (!healthy || role === "gateway") return "";
  if (role === "memory") return `shard ${shard}, ${plural(chunks, "chunk")}`;
  if (role === "decode") return gauge(used, total, `${used.toLocaleString()} of ${plural(total, "KV block")}`);
  const { cache_bytes: held, cache_capacity_bytes: room } = stats;
  return gauge(held, room, `${megabytes(held)} of ${megabytes(room)} MB cached`);
}

const gauge = (value, max, label) => element("label", {}, element("progress", { max: max || 1, value }), ` ${label}`);

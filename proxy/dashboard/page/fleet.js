// The nodes, and the cluster's figures in one line.

import { byId, fact, html, reconcile, setText, update, word } from "./dom.js";
import { MAX_LINES, showFlows } from "./flows.js";
import { amount, count, duration, percent, plural } from "./format.js";
import { hasSeveral } from "./models.js";
import { MEANINGS } from "./words.js";

const MAX_ROOMY = 3;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function showFleet(data) {
  const serves = (node) => (hasSeveral(data) && node.version ? `${node.model} ${node.version}` : "");
  const nodes = data.nodes
    .map((node) => ({ ...node, serves: serves(node) }))
    .sort((a, b) => byName(a.serves, b.serves) || byName(a.id, b.id));
  const [prefill, decode] = ["prefill", "decode"].map((role) => {
    const own = nodes.filter((node) => node.role === role);
    const list = byId(`${role}-nodes`);
    list.parentElement.hidden = !own.length;
    reconcile(list, own, (node) => node.id, createNode, drawNode);
    return own.length;
  });
  byId("map").classList.toggle("split", prefill > 0 && decode > 0);
  byId("map").classList.toggle("crowded", Math.max(prefill, decode) > MAX_ROOMY);
  setText(byId("routing"), settings(data));
  setText(byId("fleet-note"), note(prefill, decode, data.flows));
  showSummary(data);
  showFlows(data.flows, nodes);
}

function settings({ transfer, disaggregate, routing_policy, ttft_target, itl_target }) {
  const routing = `transfer ${transfer} · disaggregate ${disaggregate} · routing ${routing_policy}`;
  const targets = `targets: first token ${duration(ttft_target / 1000)}, gap ${duration(itl_target / 1000)}`;
  return disaggregate === "auto" ? `${targets} · ${routing}` : routing;
}

function note(prefill, decode, flows) {
  if (!prefill && !decode) return "No node has joined yet.";
  if (!prefill || !decode) return "Colocated: each node computes its own prompts, so no KV is handed off.";
  if (!flows.length) return "No KV has been handed off in the last minute.";
  const cut = `, for the ${MAX_LINES} of ${flows.length} pairs with the most failures or tokens`;
  const which = flows.length > MAX_LINES ? cut : "";
  const hint = flows.length > 1 ? " Select a node to see only its own." : "";
  return `Lines show the KV handed off in the last minute${which}.${hint}`;
}

function showSummary({ nodes, wanted_nodes: wanted, running_requests, queued_requests, total, plots }) {
  const ready = nodes.filter((node) => node.state === "ready").length;
  const span = `${(plots.step * plots.slots) / 60}\u00a0min`;
  const trouble = (term, number = 0) =>
    fact(word(`${term}, ${span}`, MEANINGS[term.toLowerCase()]), count(number), { class: number ? "alarming" : "" });
  update(
    byId("summary"),
    fact(word("Nodes ready", MEANINGS.ready), `${ready} of ${nodes.length}`, { class: ready < nodes.length ? "alarming" : "" }),
    fact(word("Wanted", MEANINGS.wanted), wanted ? `${count(wanted.prefill)} + ${count(wanted.decode)}` : "–"),
    fact(word("Running", MEANINGS.running), count(Math.max(0, running_requests - queued_requests))),
    fact(word("Queued", MEANINGS.queued), count(queued_requests)),
    trouble("Failed", total.counts.failed),
    trouble("Failovers", total.counts.failovers),
    trouble("Load failures", total.counts.load_failures),
  );
}

const createNode = () => html("li", { tabindex: 0 });

function drawNode(card, node) {
  const used = node.kv_blocks_in_use / node.kv_blocks;
  const speed =
    node.role === "prefill"
      ? node.prefill_rate && `${amount(node.prefill_rate)} prompt tokens/s`
      : node.step_seconds && `${duration(node.step_seconds)} a step`;
  const makeup = [
    node.serves,
    node.role_pinned && "role pinned",
    speed,
    node.kernels,
    node.tensor_parallel_size > 1 && `${node.tensor_parallel_size * node.pipeline_parallel_size} ranks`,
    node.pipeline_parallel_size > 1 && `${node.pipeline_parallel_size} stages`,
    node.hosts > 1 && `${node.hosts} hosts`,
    node.tiers?.length && `tiers: ${node.tiers.join(", ")}`,
  ].filter(Boolean).join(" · ");
  const reporting = node.state === "ready" || node.state === "draining";
  const blocks = `${count(node.kv_blocks_in_use)} of ${plural(node.kv_blocks, "KV block")} in use`;
  const switched = node.role_reason && `Switched because ${node.role_reason}`;
  card.className = `node ${node.state}`;
  card.title = [node.id, node.url, reporting && blocks, makeup, switched].filter(Boolean).join("\n");
  update(
    card,
    html("b", { class: "name" }, node.id),
    html("span", { class: `badge ${node.state}` }, node.state),
    reporting
      ? [
          html("span", { class: "load" }, `${count(node.running)} running · ${count(node.waiting)} waiting`),
          html("span", { class: "used" }, `KV ${percent(used)}`),
          html("span", { class: "meter" }, html("i", { style: { width: `${100 * used}%` } })),
          html("span", { class: "makeup" }, makeup),
        ]
      : html("span", { class: "reason" }, node.reason ?? "has not joined yet"),
  );
}

// Recent requests as timelines on one scale. Each opens to show its account.

import { accountView } from "./account.js";
import { byId, html, legendEntry, put, reconcile, setText } from "./dom.js";
import { clock, count, duration, percent } from "./format.js";

const PHASES = {
  queue: "queue",
  prompt: "no token yet",
  prefill: "prefill",
  transfer: "transfer",
  decode: "decode",
  stall: "lost to a failover",
};
const CAUSES = {
  link_closed: "its link closed",
  silent: "its heartbeat stopped",
  unhealthy: "it was unhealthy",
  node_error: "it answered with an error",
  drain: "it was draining",
};
// Few, so that a slow request of long ago does not set the scale for the newest.
const FIRST_ENDED = 10;
const list = byId("requests");
let latest;
let shown = [];
let withOlder = false;

// Numbers start again with the proxy.
const keyOf = (request) => `${request.number} ${request.unix_time}`;

export function showRequests(data) {
  latest = data.requests;
  draw();
}

function draw() {
  const troubledOnly = byId("filter").querySelector(":checked").value === "troubled";
  const held = Boolean(list.querySelector("[open], :focus-visible"));
  if (held) {
    const news = new Map(latest.map((request) => [keyOf(request), request]));
    shown = shown.map((request) => news.get(keyOf(request)) ?? request);
  } else {
    const wanted = (request) => !troubledOnly || request.failure || request.incidents.length;
    const all = latest.filter(wanted);
    const older = all.filter((request) => request.outcome !== "running").slice(FIRST_ENDED);
    shown = withOlder ? all : all.filter((request) => !older.includes(request));
    byId("older").hidden = !older.length;
    setText(byId("older"), `${withOlder ? "Hide" : "Show"} ${count(older.length)} older`);
  }
  const longest = Math.max(1e-3, ...shown.map((request) => request.seconds));
  list.style.setProperty("--longest", longest);
  reconcile(list, shown, keyOf, createRow, drawRow);
  byId("held").hidden = !held;
  byId("no-requests").hidden = shown.length > 0;
  const none = troubledOnly ? "No errors, failovers or load failures." : "No requests yet. Try a prompt above.";
  setText(byId("no-requests"), none);
  setText(byId("scale"), shown.length ? `Timeline, 0 to ${duration(longest)}` : "Timeline");
}

const createRow = () =>
  html("details", {}, html("summary", { class: "request" }), html("div", { class: "inside" }));

function drawRow(row, request) {
  const { account, failure, incidents, outcome } = request;
  const number = (text) => html("span", { class: "number" }, text);
  const route = request.nodes.join(" → ") || "–";
  put(
    row.firstChild,
    html("time", {}, clock(1000 * request.unix_time)),
    html("code", { title: request.request_id }, request.request_id),
    html("span", { title: route }, route),
    timeline(request),
    number(`${count(request.prompt_tokens)} → ${count(request.output_tokens)}`),
    number(percent(account && request.cached_tokens / request.prompt_tokens)),
    number(duration(account?.seconds.first_token)),
    number(duration(request.seconds)),
    html("span", { class: "outcome" }, html("span", { class: `badge ${outcome}` }, outcome)),
  );
  put(
    row.lastChild,
    html("p", {}, html("code", {}, request.request_id)),
    incidents.map((incident) => html("p", { class: "alarming" }, describe(incident))),
    failure && html("p", { class: "error" }, explain(failure)),
    account ? accountView(account, request.cached_tokens) : html("p", { class: "note" }, "No node has given an account of it."),
  );
}

function timeline({ spans, incidents }) {
  const scaled = (seconds) => `calc(100% * ${seconds} / var(--longest))`;
  const words = spans.map(([phase, start, end]) => `${PHASES[phase]} ${duration(end - start)}`);
  return html(
    "span",
    { class: "timeline", role: "img", "aria-label": [...words, ...incidents.map(describe)].join(", ") },
    spans.map(([phase, start, end], index) =>
      html("i", { class: phase, title: words[index], style: { left: scaled(start), width: scaled(end - start) } }),
    ),
    incidents.map((incident) =>
      html("i", { class: `mark ${incident.kind}`, title: describe(incident), style: { left: scaled(incident.at) } }),
    ),
  );
}

function describe({ kind, at, node, cause }) {
  if (kind === "load_failure") return `A load of KV failed before the token at ${duration(at)}.`;
  return `Failover at ${duration(at)}: moved off ${node}, as ${CAUSES[cause] ?? cause}.`;
}

const explain = ({ status, code, message }) =>
  `${status}${code ? ` ${code}` : ""}: ${message || "the message went only to the client, as it may quote the request."}`;

put(
  byId("phases"),
  ["queue", "prefill", "transfer", "decode"].map((phase) => legendEntry(phase, phase)),
  legendEntry("mark failover", "failover"),
  legendEntry("mark load_failure", "load failure"),
);

/** It ends a hold, too. */
function drawAnew() {
  list.replaceChildren();
  draw();
}

byId("filter").addEventListener("change", drawAnew);
byId("older").addEventListener("click", () => {
  withOlder = !withOlder;
  drawAnew();
});

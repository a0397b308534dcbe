// One request: a line as its client saw it, which opens to show each attempt by itself.

import { accountView } from "./account.js";
import { html, update } from "./dom.js";
import { clock, count, duration, percent, plural } from "./format.js";

export const PHASES = {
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
const MAX_ROUTES = 3;

export const createRow = () =>
  html("details", {}, html("summary", { class: "request" }), html("div", { class: "inside" }));

export function drawRow(row, request) {
  const { attempts, doubt, failure, outcome } = request;
  const number = (text) => html("span", { class: "number" }, text);
  const sizes = `${plural(request.prompt_tokens, "token")} in, ${count(request.output_tokens)} out`;
  const firstToken = request.first_token === null ? "" : `, the first after ${duration(request.first_token)}`;
  const origin = [
    request.tenant !== "(default)" && `Tenant ${request.tenant}`,
    request.version && `Version ${request.version}`,
  ].filter(Boolean).join(" · ");
  update(
    row.firstChild,
    html("time", {}, clock(1000 * request.unix_time)),
    html("code", { title: request.request_id }, request.request_id),
    routes(attempts),
    timeline(request.spans, attempts.flatMap((attempt) => attempt.incidents)),
    number(`${count(request.prompt_tokens)} → ${count(request.output_tokens)}`),
    number(percent((request.cached_tokens ?? NaN) / request.prompt_tokens)),
    number(duration(request.first_token)),
    number(duration(request.seconds)),
    html("span", { class: "outcome" }, html("span", { class: `badge ${outcome}` }, outcome)),
  );
  update(
    row.lastChild,
    html("p", {}, html("code", {}, request.request_id), ` · ${sizes}${firstToken}`),
    origin && note(origin),
    attempts[0]?.number > 1 && note(`Not shown: ${plural(attempts[0].number - 1, "earlier attempt")}.`),
    attempts.map((attempt) => attemptView(attempt, attempts.length > 1 || attempt.given_up)),
    !attempts.length && note("It has reached no node."),
    attempts.at(-1)?.given_up && outcome === "running" && note("It waits for a node to resume on."),
    failure && html("p", { class: "error" }, explain(failure)),
    doubt && note(`${doubt} These are the last figures that it gave.`),
  );
}

const note = (text) => html("p", { class: "note" }, text);
const routeOf = (attempt) => attempt.nodes.join(" → ");

/** A line for each attempt, struck out if it was given up. */
function routes(attempts) {
  const last = attempts.slice(-MAX_ROUTES);
  const earlier = (last[0]?.number ?? 1) - 1;
  return html(
    "span",
    { class: "routes" },
    earlier && html("span", { class: "note" }, `${count(earlier)} before:`),
    last.map((attempt) => html(attempt.given_up ? "s" : "span", { title: routeOf(attempt) }, routeOf(attempt))),
    !last.length && "–",
  );
}

function attemptView(attempt, oneOfSeveral) {
  const { account, incidents, start, end } = attempt;
  const title = `Attempt ${attempt.number}, from ${duration(start)} to ${duration(end)}`;
  const answered = account && attempt.output_tokens > 0;
  const whyNoAccount = attempt.took_over ? "took the running stream over" : "no token, and so no account";
  return html(
    "div",
    { class: oneOfSeveral ? "attempt one-of-several" : "attempt" },
    oneOfSeveral && [
      html("h3", {}, `${title}: ${plural(attempt.output_tokens, "token")}`),
      timeline(attempt.spans, incidents),
    ],
    account
      ? accountView(account, attempt.cached_tokens, answered)
      : html("p", {}, routeOf(attempt), html("span", { class: "note" }, ` · ${whyNoAccount}`)),
    incidents.map((incident) => html("p", { class: incident.kind === "move" ? "note" : "alarming" }, describe(incident))),
  );
}

function timeline(spans, incidents) {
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
  const [when, why] = [duration(at), CAUSES[cause] ?? cause];
  if (kind === "load_failure") return `A load of KV failed on ${node} before the token at ${when}.`;
  if (kind === "prefill_lost") return `Lost ${node} at ${when}: the decode node computes the KV that has not arrived.`;
  if (kind === "move") return `Moved at ${when}: ${node} was crowded, and another node had caught up with the stream.`;
  if (kind === "gave_up") return `Gave up on ${node} at ${when}, as ${why}, and no retry was left.`;
  return `Failover at ${when}: moved off ${node}, as ${why}.`;
}

const explain = ({ status, code, message }) =>
  `${status}${code ? ` ${code}` : ""}: ${message || "the message went only to the client, as it may quote the request."}`;

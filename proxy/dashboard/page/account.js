// A request's account: where its KV came from, and where the time to its first token went.

import { html, legendEntry, word } from "./dom.js";
import { count, duration, plural } from "./format.js";

export const SOURCES = ["local", "pushed", "pulled", "offloaded", "computed"];
const STAGES = ["queue", "prefill", "transfer", "other"];

/** `timed` is false where the account's times are not those of its nodes. */
export function accountView(account, cachedTokens, timed = true) {
  const { prompt_tokens: tokens, seconds, speculation } = account;
  const prompt = SOURCES.reduce((total, source) => total + tokens[source], 0);
  const other = seconds.first_token - seconds.queue - seconds.prefill - seconds.transfer;
  const times = { ...seconds, other: other > seconds.first_token / 50 ? other : 0 };
  const drafts = { accepted: speculation.accepted, rejected: speculation.drafted - speculation.accepted };
  const route = account.prefill_node
    ? `${account.prefill_node} → ${account.decode_node}${account.transport ? ` by ${account.transport}` : ""}`
    : `${account.decode_node}, with no hand-off`;
  const troubles = [
    account.failovers && plural(account.failovers, "failover"),
    account.load_failures && plural(account.load_failures, "load failure"),
  ].filter(Boolean);
  return html(
    "div",
    { class: "account" },
    html(
      "p",
      {},
      route,
      account.moves && html("span", { class: "badge move" }, plural(account.moves, "move")),
      troubles.map((words) => html("span", { class: "badge stall" }, words)),
    ),
    shares([`${plural(prompt, "prompt token")}, ${count(cachedTokens)} `, word("cached")], SOURCES, tokens, prompt, count),
    timed && shares(`First token after ${duration(seconds.first_token)}`, STAGES, times, seconds.first_token, duration),
    speculation.drafted > 0 &&
      shares([`${plural(speculation.drafted, "token")} `, word("drafted")], Object.keys(drafts), drafts, speculation.drafted, count),
  );
}

function shares(title, names, values, whole, format) {
  const present = names.filter((name) => values[name] > 0);
  const part = (name) => html("i", { class: name, style: { width: `${(100 * values[name]) / whole}%` } });
  return html(
    "div",
    {},
    html("h3", {}, title),
    html("div", { class: "shares" }, present.map(part)),
    html("ul", { class: "legend" }, present.map((name) => legendEntry(name, name, format(values[name])))),
  );
}

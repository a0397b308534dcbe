// What is plotted. Each series reads its value off a tally: one slot's, or the whole window's.

import { SOURCES } from "./account.js";
import { Chart } from "./chart.js";
import { byId, html, setText } from "./dom.js";
import { amount, duration, percent } from "./format.js";

const rate = (name) => (tally) => (tally.counts[name] ?? 0) / tally.seconds;
const rates = (...names) => names.map((name) => ({ label: name, color: name, of: rate(name) }));
const quantiles = (name) => [
  { label: "median", color: "main", of: (tally) => tally[name].p50 },
  { label: "p99", color: "tail", of: (tally) => tally[name].p99 },
];
const share = (label, color, part) => ({ label, color, of: ({ counts }) => part(counts) / counts.prompt });
const ownHits = (counts) => Math.min(counts.local, counts.cached);

const wholeBlocks = html("span", {});

const charts = [
  { title: "Time to first token", format: duration, series: quantiles("first_token") },
  { title: "Gap between tokens", format: duration, series: quantiles("token_gap") },
  {
    title: "Output tokens a second",
    format: amount,
    stacked: true,
    series: [{ label: "output", color: "main", of: rate("output") }],
  },
  {
    title: "Cache hit rate of prompt tokens",
    note: wholeBlocks,
    format: percent,
    top: 1,
    stacked: true,
    headline: share("any cache", null, (counts) => counts.cached),
    series: [
      share("decode node", "local", ownHits),
      share("elsewhere", "offloaded", (counts) => counts.cached - ownHits(counts)),
      share(null, "rest", (counts) => counts.prompt - counts.cached), // a miss is not the same as no request
    ],
  },
  { title: "Prompt tokens a second, by source", format: amount, stacked: true, series: rates(...SOURCES) },
  { title: "Requests a second", format: amount, stacked: true, series: rates("ok", "cancelled", "failed") },
  {
    title: "Drafts a second",
    format: amount,
    stacked: true,
    headline: { label: "drafted", color: null, of: rate("drafted") },
    series: [
      { label: "accepted", color: "accepted", of: rate("accepted") },
      { label: "rejected", color: "rejected", of: (tally) => rate("drafted")(tally) - rate("accepted")(tally) },
    ],
  },
].map((plot) => new Chart(byId("plots"), plot));

export function showPlots({ plots, total, nodes }) {
  const size = nodes.find((node) => node.block_size)?.block_size;
  const blocks = size ? `whole blocks of ${size} tokens` : "whole blocks";
  setText(wholeBlocks, `Hits come in ${blocks}, so the end of a prompt always misses.`);
  for (const chart of charts) chart.show(plots, total);
}

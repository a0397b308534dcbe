// The models and their versions. With one of each, and no node refused, there is nothing to show.

import { byId, html, update, word } from "./dom.js";
import { percent, plural } from "./format.js";

/** Whether a node's or a request's version needs naming. */
export const hasSeveral = ({ models }) => models.length > 1 || models[0]?.versions.length > 1;

export function showModels(data) {
  byId("models").hidden = !hasSeveral(data) && !data.refused.length;
  update(byId("versions"), data.models.map(modelView));
  update(byId("refused-nodes"), data.refused.map(refusedView));
}

function modelView({ name, versions }) {
  if (!versions.length) return html("li", {}, html("b", {}, name), html("span", { class: "note" }, "It has no node yet."));
  return versions.map((version) => versionView(name, version));
}

function versionView(name, { id, root, revision, allowed, share, ready_nodes: nodes, active_requests: requests }) {
  const facts = [
    !allowed && "removed",
    plural(nodes, "ready node"),
    plural(requests, "request"),
    [root, revision].filter(Boolean).join("@"),
  ];
  return html(
    "li",
    {},
    html("span", {}, html("b", {}, name), " ", html("code", {}, id)),
    html("span", {}, `${percent(share)} of `, word("traffic")),
    html("span", { class: "note" }, facts.filter(Boolean).join(" · ")),
    html("span", { class: "meter" }, html("i", { style: { width: `${100 * share}%` } })),
  );
}

const refusedView = ({ id, reason }) => html("li", {}, html("b", {}, id), ` is refused: ${reason}.`);

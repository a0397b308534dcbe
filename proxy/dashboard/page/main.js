// Asks the proxy for news every second, and shows whether it is reachable and unlocked.

import { byId, setText } from "./dom.js";
import { showFleet } from "./fleet.js";
import { clock } from "./format.js";
import "./meanings.js";
import { showModels } from "./models.js";
import { showPlots } from "./plots.js";
import { offerModels } from "./prompt.js";
import { hasKey, setKey, snapshot } from "./proxy.js";
import { followed, showOutOfTouch, showRequests } from "./requests.js";
import { showRoles } from "./roles.js";

const EVERY_MS = 1000;
const main = document.querySelector("main");
let timer;
let polls = 0;
let heardAt = null;

async function poll() {
  clearTimeout(timer);
  if (document.hidden || !byId("unlock").hidden) return;
  const mine = ++polls;
  const seconds = byId("window").querySelector(":checked").value;
  const [data, error] = await snapshot(seconds, followed()).then(
    (data) => [data, null],
    (error) => [null, error],
  );
  if (mine !== polls) return;
  if (error?.status === 401) return askForKey();
  timer = setTimeout(poll, EVERY_MS);
  if (data) show(data);
  else showDisconnected(error);
}

function show(data) {
  heardAt = Date.now();
  const { status, reason } = data.health;
  showStatus(status === "ok" ? "live" : status, reason && `Requests cannot be served: ${reason}.`);
  main.hidden = false;
  byId("forget").hidden = !hasKey();
  setText(byId("model"), data.models.length > 1 ? `${data.models.length} models` : data.model ?? "");
  offerModels(data.models);
  showModels(data);
  showFleet(data);
  showRoles(data);
  showPlots(data);
  showRequests(data);
}

function showDisconnected(error) {
  const cause = error.status ? `answers with an error (${error.message})` : "does not answer";
  const age = heardAt ? ` What you see is from ${clock(heardAt)}.` : "";
  showStatus("disconnected", `Disconnected: the proxy ${cause}.${age} Trying again every second.`);
  showOutOfTouch();
}

function showStatus(status, warning) {
  setText(byId("status"), status);
  byId("status").className = `badge ${status}`;
  document.title = `kvrelay: ${status}`;
  main.classList.toggle("stale", status === "disconnected");
  byId("banner").hidden = !warning;
  setText(byId("banner"), warning ?? "");
}

function askForKey() {
  byId("refused").hidden = !hasKey();
  setKey(null);
  showStatus("locked");
  main.hidden = byId("forget").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  showStatus("connecting");
  poll();
});

byId("forget").addEventListener("click", () => {
  setKey(null);
  location.reload();
});

byId("window").addEventListener("change", poll);
document.addEventListener("visibilitychange", poll);

if ("needsKey" in document.body.dataset && !hasKey()) askForKey();
else poll();

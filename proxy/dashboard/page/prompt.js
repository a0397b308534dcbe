// The box to try a prompt. It is an ordinary client of the OpenAI routes.

import { accountView } from "./account.js";
import { byId, html, put, reconcile, setText } from "./dom.js";
import { duration, plural } from "./format.js";
import { Refusal, generate } from "./proxy.js";

const [form, choice, mode, answer] = ["try", "try-model", "mode", "answer"].map(byId);
let models = [];
let running = null;

export function offerModels(served) {
  models = served;
  byId("which").hidden = models.length < 2;
  reconcile(choice, models, (model) => model.name, () => html("option", {}), drawOption);
  offerChat();
}

function drawOption(option, { name }) {
  option.value = option.textContent = name;
}

function offerChat() {
  const possible = models.find((model) => model.name === choice.value)?.chat ?? true;
  mode.querySelector("[value=chat]").disabled = !possible;
  if (!possible) mode.value = "text";
  byId("no-template").hidden = possible;
}

function request() {
  const prompt = byId("prompt").value;
  const options = {
    model: choice.value,
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
  };
  if (mode.value === "text") return ["v1/completions", { prompt, ...options }];
  return ["v1/chat/completions", { messages: [{ role: "user", content: prompt }], ...options }];
}

async function stream(signal) {
  const began = performance.now();
  let finish;
  for await (const { choices, kvrelay, usage } of generate(...request(), signal)) {
    for (const { delta, text, finish_reason } of choices) {
      write(delta?.reasoning ?? "", delta?.content ?? text ?? "");
      finish = finish_reason;
    }
    if (!kvrelay) continue;
    // After a failover, the account has the first token's times but the last attempt's nodes.
    const moved = kvrelay.failovers > 0;
    put(
      byId("try-account"),
      accountView(kvrelay, usage.prompt_tokens_details.cached_tokens, !moved),
      moved && html("p", { class: "note" }, "This is its last attempt. Its row under Recent requests shows each one."),
    );
    const took = `${plural(usage.completion_tokens, "token")} in ${duration((performance.now() - began) / 1000)}`;
    setText(byId("try-status"), finish === "length" ? `${took}, which is the limit.` : `${took}.`);
  }
}

function write(reasoning, content) {
  const following = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 8;
  answer.hidden = false;
  setText(byId("try-status"), "Streaming…");
  if (reasoning) byId("reasoning").append(reasoning);
  if (content) byId("content").append(content);
  if (following) answer.scrollTop = answer.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  // Both buttons stay where they are, so that a second press of one never lands on the other.
  // A button that was really disabled would lose the focus.
  byId("send").ariaDisabled = Boolean(running);
  byId("stop").ariaDisabled = !running;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  for (const id of ["reasoning", "content", "try-account"]) put(byId(id));
  answer.hidden = byId("try-error").hidden = true;
  setText(byId("try-status"), "Waiting for the first token…");
  setRunning(new AbortController());
  try {
    await stream(running.signal);
  } catch (error) {
    const stopped = running.signal.aborted;
    setText(byId("try-status"), stopped ? "Stopped." : "");
    byId("try-error").hidden = stopped;
    const cause = error instanceof Refusal ? error.message : `The connection failed: ${error.message}.`;
    setText(byId("try-error"), cause);
  } finally {
    setRunning(null);
  }
});

// A short answer can end between the two clicks of a double click.
byId("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});
choice.addEventListener("change", offerChat);
byId("stop").addEventListener("click", () => running?.abort());
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});

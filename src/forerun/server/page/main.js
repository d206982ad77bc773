// The conversation, and the controls around it.

import { Client, KeyError } from "./client.js";
import { Reply, element } from "./reply.js";

const NEAR_THE_END_PX = 60; // a reader who has scrolled up further is left there
const COMPOSING_KEY_CODE = 229; // Safari has ended a composition by the time its Enter arrives

const byId = (id) => document.getElementById(id);
const client = new Client();
let history = [];
let running = null; // the AbortController of the turn under way

async function connect() {
  try {
    byId("model").textContent = await client.modelName();
    askForKey(false);
    byId("problem").textContent = "";
  } catch (error) {
    report(error);
  }
}

function askForKey(needed) {
  byId("unlock").hidden = !needed;
  byId("compose").hidden = needed;
  byId(needed ? "key" : "message").focus();
  if (needed) byId("key").select();
}

function report(error) {
  byId("problem").textContent = error.message;
  if (error instanceof KeyError) askForKey(true);
}

function following(change) {
  const log = byId("log");
  const atTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END_PX;
  change();
  if (atTheEnd) log.scrollTop = log.scrollHeight;
}

async function stream(turn, parent, title, request) {
  const reply = new Reply(title);
  turn.replies.push(reply);
  following(() => parent.append(reply.node));
  try {
    for await (const event of client.reply({ ...request, messages: turn.messages }, turn.signal)) {
      following(() => reply.add(event));
    }
  } finally {
    reply.close(reply.stats ? "" : turn.signal.aborted ? "stopped" : "failed");
  }
  return reply;
}

async function answer(turn) {
  return (await stream(turn, turn.node, "", {})).content;
}

/** Neither reply reuses earlier work. They share a seed, in case the model samples. */
async function compare(turn) {
  const request = { cold: true, seed: crypto.getRandomValues(new Uint32Array(1))[0] };
  const pair = turn.node.appendChild(element("div", "pair"));
  const plain = await stream(turn, pair, "Plain", { ...request, plain: true });
  const drafted = await stream(turn, pair, "Speculative", request);
  const same = plain.content === drafted.content && plain.reasoning === drafted.reasoning;
  const verdict =
    `${same ? "Same text" : "The texts differ"}. Plain took ${plain.seconds.toFixed(2)} s, and ` +
    `speculative ${drafted.seconds.toFixed(2)} s: ` +
    `${(plain.seconds / drafted.seconds).toFixed(2)} times the speed.`;
  following(() => turn.node.append(element("p", "verdict", verdict)));
  return verdict;
}

async function takeTurn(how) {
  const text = byId("message").value;
  if (running || !text.trim()) return byId("message").focus();
  const node = element("section", "turn");
  node.append(Object.assign(element("p", "question", text), { dir: "auto" }));
  const messages = [...history, { role: "user", content: text }];
  setRunning(new AbortController());
  const turn = { node, messages, replies: [], signal: running.signal };
  byId("message").value = byId("problem").textContent = byId("status").textContent = "";
  byId("intro").hidden = true;
  byId("log").append(node);
  byId("log").scrollTop = byId("log").scrollHeight;
  let failure = null;
  try {
    byId("status").textContent = await how(turn);
  } catch (error) {
    if (!turn.signal.aborted) failure = error;
  }
  setRunning(null);
  if (node.isConnected) keep(turn, text);
  if (failure) report(failure);
}

/** What was written stays in the conversation. A message without a reply goes back to be edited. */
function keep(turn, text) {
  const [first] = turn.replies;
  if (first.content) {
    history = [...turn.messages, { role: "assistant", content: first.content }];
  } else if (!first.stats && !first.reasoning && !byId("message").value) {
    byId("message").value = text;
    turn.node.remove();
    byId("intro").hidden = Boolean(document.querySelector(".turn"));
  }
}

function setRunning(controller) {
  const wasOnButton = byId("compose").contains(document.activeElement);
  running = controller;
  byId("send").hidden = byId("compare").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (wasOnButton) byId("message").focus(); // a button that is hidden would drop the focus
}

function isComposing(event) {
  return event.isComposing || event.keyCode === COMPOSING_KEY_CODE;
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  takeTurn(answer);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !isComposing(event)) {
    event.preventDefault();
    takeTurn(answer);
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event)) running?.abort();
});
byId("compare").addEventListener("click", () => takeTurn(compare));
byId("stop").addEventListener("click", (event) => {
  if (event.detail <= 1) running?.abort(); // it appears under the second half of a double click
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  byId("log").replaceChildren(byId("intro"));
  byId("intro").hidden = false;
  byId("message").focus();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  client.key = byId("key").value.trim();
  connect();
});
connect();

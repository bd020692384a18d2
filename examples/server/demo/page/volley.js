// The first view: a volley of requests against one rule, with a row for each request.

import { clear, element, OUT_OF_REACH, roundStep, shape, showProblem } from "./draw.js";
import { changes, chosenRule, showChosenRule, target } from "./rules.js";

// The page sees what a client sees, so a wait is an answer that takes longer than this.
const NOTICEABLE_MS = 40;
const ROW_HEIGHT = 15;
// Room to the right of the last mark for its note.
const NOTE_WIDTH = 140;

let volley = new AbortController();
let requests = [];
let rows = 20;

function outcomeOf(request) {
  if (request.status >= 400) return "reject";
  return request.answered - request.sent > NOTICEABLE_MS ? "delay" : "pass";
}

function quotaOf(request) {
  return /;r=(\d+)/.exec(request.quota ?? "")?.[1] ?? "–";
}

function drawRequest(svg, request, x, y) {
  const outcome = outcomeOf(request), row = shape(svg, "g", { class: `request ${outcome}` });
  let note = `${quotaOf(request)} left`;
  if (outcome === "reject") {
    shape(row, "text", { x: x(request.answered), y: y + 4, "text-anchor": "middle" }, "✕");
    note = request.retry_ms ? `${request.status}, retry in ${request.retry_ms} ms` : `${request.status}`;
  } else {
    shape(row, "rect", { x: x(request.sent), y: y - 1, width: x(request.answered) - x(request.sent), height: 2 });
    shape(row, "rect", { x: x(request.answered), y: y - 4, width: x(request.ended) - x(request.answered), height: 8, opacity: 0.3 });
    shape(row, "circle", { cx: x(request.answered), cy: y, r: 4 });
    if (outcome === "delay") note = `waited ${Math.round(request.answered - request.sent)} ms`;
  }
  shape(row, "text", { x: x(request.ended) + 10, y: y + 4 }, note);
}

export function draw() {
  const svg = element("timeline"), height = rows * ROW_HEIGHT + 12;
  const width = clear(svg, height + 18);
  const span = Math.max(3000, ...requests.map(request => request.ended));
  const x = ms => 12 + ms / span * (width - 12 - NOTE_WIDTH);
  const axis = shape(svg, "g", { class: "axis" });
  for (let ms = 0; ms <= span; ms += roundStep(span, width > 600 ? 9 : 5)) {
    shape(axis, "line", { x1: x(ms), x2: x(ms), y1: 0, y2: height });
    shape(axis, "text", { x: x(ms), y: height + 14, "text-anchor": "middle" }, `${ms / 1000} s`);
  }
  if (requests.length === 0) {
    shape(axis, "text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "Each request that you send gets a row here.");
  }
  for (const [index, request] of requests.toSorted((a, b) => a.sent - b.sent).entries()) {
    drawRequest(svg, request, x, 12 + index * ROW_HEIGHT);
  }
  for (const outcome of ["pass", "delay", "reject"]) {
    element(outcome).textContent = requests.filter(request => outcomeOf(request) === outcome).length;
  }
  element("quota").textContent = requests.length ? quotaOf(requests.at(-1)) : "–";
}

async function showMostRefused() {
  const keys = await (await fetch("/demo/refused")).json();
  element("most-refused").hidden = keys.length === 0;
  element("refused").replaceChildren();
  for (const cells of keys) {
    const row = element("refused").insertRow();
    for (const cell of cells) row.insertCell().textContent = cell;
  }
}

export function stop() {
  volley.abort();
  element("limits-view").dataset.state = "done";
}

function reset(count) {
  stop();
  requests = [];
  rows = count;
  showProblem("volley-problem", "");
  draw();
}

async function fire(count, gap) {
  reset(count);
  const { signal } = volley = new AbortController();
  element("limits-view").dataset.state = "running";
  try {
    const body = JSON.stringify({ rule: chosenRule().name, changes: changes(), ...target(), requests: count, gap_ms: gap });
    const response = await fetch("/demo/fire", { method: "POST", headers: { "content-type": "application/json" }, body, signal });
    if (!response.ok) throw new Error(await response.text());
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done;) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      requests.push(...lines.map(line => JSON.parse(line)));
      draw();
    }
    await showMostRefused();
  } catch (error) {
    // A TypeError is how fetch reports a failure of the network.
    if (error instanceof TypeError) showProblem("server-problem", OUT_OF_REACH);
    else if (!signal.aborted) showProblem("volley-problem", error.message);
  }
  if (!signal.aborted) element("limits-view").dataset.state = "done";
}

element("rule").onchange = () => { showChosenRule(); reset(20); };
element("steady").onclick = () => fire(30, 100);
element("volley-form").onsubmit = event => { event.preventDefault(); fire(20, 0); };

// The second view: one flood against a protected and an unprotected backend. Every figure here is
// worked out from the server's reports, which come five times a second.

import { announce, element, OUT_OF_REACH, showProblem, timeChart } from "./draw.js";

const SIDES = ["protected", "unprotected"];
// Rates are averaged over 1.2 s. Workers finish in bunches, and that is a whole number of bunches for
// each choice of work.
const RATE_REPORTS = 6;
// The tables cover 3 s.
const TABLE_REPORTS = 15;
const MIN_SPAN_SECONDS = 20;
const NORMAL_CLOSURE = 1000;

const form = element("flood-form");
let socket = null;
let reports = [];

const capacityOf = report => report.workers * 1000 / report.work_ms;

function total(someReports, side, tenant, field) {
  return someReports.reduce((sum, report) => sum + report[side].outcomes[tenant][field], 0);
}

// For each report, how many of the tenant's requests were being served a second.
function servedRates(side, tenant) {
  return reports.map((report, index) => {
    const first = Math.max(0, index + 1 - RATE_REPORTS);
    const seconds = report.seconds - (reports[first - 1]?.seconds ?? 0);
    return total(reports.slice(first, index + 1), side, tenant, "served") / seconds;
  });
}

function drawTable(side) {
  const recent = reports.slice(-TABLE_REPORTS);
  for (const row of element(side).querySelectorAll("[data-tenant]")) {
    const [served, refused, timedOut, latency] =
      ["served", "refused", "timed_out", "latency_ms"].map(field => total(recent, side, row.dataset.tenant, field));
    const ended = served + refused + timedOut;
    const share = count => ended ? `${Math.round(100 * count / ended)}%` : "–";
    const texts = [share(served), served ? `${Math.round(latency / served)} ms` : "–", share(refused), share(timedOut)];
    const cells = row.querySelectorAll("td");
    for (const [index, text] of texts.entries()) cells[index].textContent = text;
    if (row.dataset.tenant !== "quiet") continue;
    for (const headline of [cells[0], element("verdict").querySelector(`[data-side="${side}"]`)]) {
      headline.textContent = share(served);
      headline.classList.toggle("pass", ended > 0 && served >= 0.9 * ended);
      headline.classList.toggle("reject", served < 0.9 * ended);
    }
  }
}

function drawCharts(side) {
  const times = reports.map(report => report.seconds), zeros = times.map(() => 0);
  const span = Math.max(MIN_SPAN_SECONDS, ...times);
  const chart = name => element(side).querySelector(`[data-chart="${name}"]`);

  const quiet = servedRates(side, "quiet");
  const both = servedRates(side, "noisy").map((rate, index) => rate + quiet[index]);
  const capacity = reports.map(capacityOf);
  timeChart(chart("served"), {
    times, span,
    top: reports.length ? 1.25 * Math.max(...capacity) : 100,
    series: [
      { style: "area quiet", values: quiet, base: zeros },
      { style: "area noisy", values: both, base: quiet },
      { style: "dashed", values: capacity },
    ],
  });

  const inFlight = reports.map(report => report[side].in_flight);
  const workers = reports.map(report => report.workers);
  const limits = side === "protected" && reports.at(-1)?.is_watched ? reports.map(report => report.limit) : [];
  const top = 1.1 * Math.max(20, ...inFlight, ...workers, ...limits);
  timeChart(chart("in-flight"), {
    times, span, top,
    series: [
      { style: "area in-flight", values: inFlight, base: zeros },
      { style: "dashed", values: workers },
      // A limit that is not being enforced lies above everything.
      { style: "line limit", values: limits.map(limit => limit ?? top) },
    ],
  });
}

function summaryOf(side, report) {
  if (side === "unprotected") {
    const queued = Math.max(0, report.unprotected.in_flight - report.workers);
    return `Queueing for a worker: ${queued}. This chart has its own scale.`;
  }
  if (!report.is_watched) return "No adaptive rule named “backend” has seen these requests, so there is no limit to draw.";
  if (!report.limit) return "No limit is being enforced, since the backend shows no lasting queue.";
  const learnt = report.unloaded_ms ? `With no queue, it expects answers in ${report.unloaded_ms} ms.` : "It is still timing the backend.";
  return `The limit is ${report.limit}. ${learnt}`;
}

export function draw() {
  for (const side of SIDES) {
    drawTable(side);
    drawCharts(side);
    element(side).querySelector("[data-summary]").textContent = reports.length ? summaryOf(side, reports.at(-1)) : "Start the flood to fill these charts.";
  }
}

const setStatus = text => announce("flood-status", text);

const rateText = rate => rate < 10 ? Number(rate.toFixed(1)) : Math.round(rate);

function statusOf(report) {
  const [capacity, quiet, noisy] = [capacityOf(report), report.quiet_rate, report.noisy_rate].map(rateText);
  const workers = report.workers === 1 ? "1 worker" : `${report.workers} workers`;
  const load = ((report.quiet_rate + report.noisy_rate) / capacityOf(report)).toFixed(1);
  return `${workers} can serve ${capacity} requests a second. The quiet tenant sends ${quiet}, and you send ${noisy}: ${load} times the capacity.`;
}

function sendSettings() {
  if (socket?.readyState !== WebSocket.OPEN) return;
  socket.send(JSON.stringify({ load: Number(form.elements.load.value), work_ms: Number(form.elements.work.value) }));
}

function start() {
  reports = [];
  showProblem("flood-problem", "");
  setStatus("Starting.");
  element("flood").textContent = "Stop";
  draw();
  socket = new WebSocket(`${location.origin.replace("http", "ws")}/demo/flood`);
  socket.onopen = sendSettings;
  socket.onmessage = message => {
    reports.push(JSON.parse(message.data));
    setStatus(statusOf(reports.at(-1)));
    draw();
  };
  socket.onclose = ({ code, reason }) => {
    stop();
    if (code === NORMAL_CLOSURE) setStatus("The minute is up. The charts show the whole flood.");
    else if (reason) showProblem("flood-problem", `The flood cannot run: ${reason}.`);
    else showProblem("server-problem", OUT_OF_REACH);
  };
}

export function stop() {
  if (!socket) return;
  socket.onmessage = socket.onclose = null;
  socket.close();
  socket = null;
  element("flood").textContent = "Start the flood";
  setStatus("Stopped.");
}

for (const side of SIDES) element(side).append(element("side").content.cloneNode(true));
form.onchange = sendSettings;
form.onsubmit = event => {
  event.preventDefault();
  if (socket) stop();
  else start();
};

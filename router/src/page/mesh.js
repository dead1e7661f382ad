// The workers and the rates, from /status once a second while the tab is visible.

import { api, bar, bytes, count, credentials, element, find } from "./common.js";

const POLL_MS = 1000;
const POLL_PATIENCE_MS = 15000;
/** Rates are over this many polls, since a step can take longer than one. */
const RATE_POLLS = 5;
const HISTORY_POINTS = 40;
const SVG = "http://www.w3.org/2000/svg";

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const received = (worker) => sum(Object.values(worker.bytes_received));
const rates = [
  { title: "Prompt tokens", role: "prefill", read: (worker) => worker.tokens_prefilled, format: count },
  { title: "KV transferred", role: "transfer", read: received, format: bytes },
  { title: "Output tokens", role: "decode", read: (worker) => worker.tokens_generated, format: count },
].map((rate) => ({ ...rate, history: Array(HISTORY_POINTS).fill(0) }));

/** Oldest first, each with the workers that answered. */
let polls = [];

/** How fast a counter grows. */
function perSecond(worker, read, now) {
  const before = polls.find((poll) => poll.workers.has(worker.id));
  return before ? Math.max(0, read(worker) - read(before.workers.get(worker.id))) / ((now - before.at) / 1000) : 0;
}

function sparkline(history) {
  const top = Math.max(...history, 1);
  const points = history.map((value, x) => `${x},${29 - (27 * value) / top}`).join(" ");
  const [svg, area, line] = ["svg", "polygon", "polyline"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("viewBox", `0 0 ${HISTORY_POINTS - 1} 30`);
  svg.setAttribute("preserveAspectRatio", "none");
  area.setAttribute("points", `0,30 ${points} ${HISTORY_POINTS - 1},30`);
  line.setAttribute("points", points);
  svg.append(area, line);
  return svg;
}

function rateCard(rate, workers, now) {
  const value = sum(workers.map((worker) => perSecond(worker, rate.read, now)));
  rate.history = [...rate.history.slice(1), value];
  const figure = element("div", "figure", rate.format(value), element("small", "", " /s"));
  return element("div", `card ${rate.role}`, element("div", "note", rate.title), figure, sparkline(rate.history));
}

function meter(title, text, parts) {
  return element("div", "meter", element("div", "note", element("span", "", title), element("b", "", text)), bar(parts));
}

/** As `baton status` prints it. These first digits survive the rounding of a 64-bit number. */
const groupName = ({ group }) => `group ${Math.floor(group / 2 ** 40).toString(16).padStart(6, "0")}`;

function workerRow(worker, now) {
  const name = element("div", "id", worker.id);
  if (worker.state !== "ready") name.append(element("span", "tag", worker.state));
  const transports = new Set(worker.links.map((link) => link.transport));
  const seat = worker.group && `rank ${worker.group.rank} of ${worker.group.size} in ${groupName(worker.group)}`;
  const facts = [seat, worker.device, ...[...transports].map((transport) => `${transport} transport`)].filter(Boolean);
  const busy = Math.min(1, perSecond(worker, (status) => status.busy_us / 1e6, now));
  const [used, cached] = [worker.pages_in_use, worker.pages_cached].map((pages) => pages / worker.pages_total);
  const percent = (share) => `${Math.round(100 * (share || 0))}%`;
  return element("div", "worker",
    element("div", "", name, element("div", "note", facts.join(" · ") || worker.address)),
    meter(`${worker.running} running, ${worker.waiting} waiting`, `${percent(busy)} busy`, [["", busy]]),
    meter(`KV ${percent(cached)} cached`, `${percent(used)} in use`, [["", used], ["faint", cached]]));
}

function render({ workers, needed }) {
  const now = performance.now();
  find("#rates").replaceChildren(...rates.map((rate) => rateCard(rate, workers, now)));
  for (const role of ["prefill", "decode"]) {
    const rows = workers.filter((worker) => worker.role === role).map((worker) => workerRow(worker, now));
    const whole = workers.filter((worker) => worker.role === role && !worker.group?.rank);
    const wanted = needed[role].workers + needed[role].for_queue;
    find(`#${role} small`).textContent = `${whole.length} up · load calls for ${wanted.toFixed(1)}`;
    find(`#${role} .workers`).replaceChildren(...(rows.length ? rows : [element("p", "note", "No workers")]));
  }
  const answered = workers.filter((worker) => worker.state !== "unreachable");
  polls = [...polls, { at: now, workers: new Map(answered.map((worker) => [worker.id, worker])) }].slice(-RATE_POLLS);
  const serving = workers.some((worker) => worker.role === "decode" && ["ready", "degraded"].includes(worker.state));
  say(serving ? "Serving" : "Waiting for a decode worker", serving);
}

function say(text, isGood) {
  const health = find("#health");
  if (health.textContent !== text) Object.assign(health, { textContent: text, className: isGood ? "good" : "" });
}

function askForKey() {
  say("Locked", false);
  [find("main").hidden, find("#unlock").hidden] = [true, false];
  find("#key-note").textContent = credentials.key ? "That key was refused." : "It stays in this tab's memory.";
  find("#key").select();
  return new Promise((resolve) => {
    find("#unlock").onsubmit = (event) => {
      event.preventDefault();
      credentials.key = find("#key").value.trim();
      resolve();
    };
  });
}

async function poll() {
  const get = async (path) => (await api(path, { signal: AbortSignal.timeout(POLL_PATIENCE_MS) })).json();
  const [status, models] = await Promise.all([get("status"), get("v1/models")]);
  if (find("#model").textContent !== models.data[0].id) find("#model").textContent = models.data[0].id;
  render(status);
  [find("main").hidden, find("#unlock").hidden] = [false, true];
}

for (;;) {
  try {
    if (!document.hidden) await poll();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    say("The router does not answer", false);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}

// The workers and the rates, from /status once a second while the tab is visible.

import { api, bar, bytes, count, credentials, element, find, setText, update } from "./common.js";

const POLL_MS = 1000;
/** The router itself waits two seconds for a worker. */
const POLL_TIMEOUT_MS = 6000;
/** A locked page tries its key again after this many polls. Each refusal is a line in the router's log. */
const LOCKED_POLLS = 10;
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
/** Polls to go until the key is tried again. */
let lockedFor = 0;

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

const takesWork = (worker) => ["ready", "degraded"].includes(worker.state);

function workerRow(worker, now, hasModels) {
  const name = element("div", "id", worker.id);
  if (worker.state !== "ready") name.append(element("span", `tag ${worker.state}`, worker.state));
  const transports = [...new Set(worker.links.map((link) => `${link.transport} transport`))];
  const seat = worker.group && `rank ${worker.group.rank} of ${worker.group.size} in ${groupName(worker.group)}`;
  const facts = [hasModels && worker.model, worker.host, seat, worker.device, ...transports].filter(Boolean);
  const title = element("div", "", name, element("div", "note", facts.join(" · ") || worker.address));
  if (worker.state === "unreachable") return element("div", "worker", title);
  const busy = Math.min(1, perSecond(worker, (status) => status.busy_us / 1e6, now));
  const [used, cached] = [worker.pages_in_use, worker.pages_cached].map((pages) => pages / worker.pages_total);
  const percent = (share) => `${Math.round(100 * (share || 0))}%`;
  return element("div", "worker", title,
    meter(`${worker.running} running, ${worker.waiting} waiting`, `${percent(busy)} busy`, [["", busy]]),
    worker.role === "encode" ? element("div", "note", `Images encoded: ${count(worker.images_encoded)}`) :
    meter(`KV ${percent(cached)} cached`, `${percent(used)} in use`, [["", used], ["faint", cached]]));
}

function render({ workers, needed, queued }, hasModels) {
  const now = performance.now();
  update(find("#rates"), rates.map((rate) => rateCard(rate, workers, now)));
  setText("#queue b", count(queued ?? 0));
  find("#encode").hidden = !workers.some((worker) => worker.role === "encode");
  for (const role of ["encode", "prefill", "decode"]) {
    const rows = workers.filter((worker) => worker.role === role).map((worker) => workerRow(worker, now, hasModels));
    const whole = workers.filter((worker) => worker.role === role && !worker.group?.rank);
    const up = whole.filter(takesWork).length;
    const wanted = needed[role].workers + needed[role].for_queue;
    setText(`#${role} small`, `${up < whole.length ? `${up} of ${whole.length}` : up} up · load calls for ${wanted.toFixed(1)}`);
    update(find(`#${role} .workers`), rows.length ? rows : [element("p", "note", "No workers")]);
  }
  const answered = workers.filter((worker) => worker.state !== "unreachable");
  polls = [...polls, { at: now, workers: new Map(answered.map((worker) => [worker.id, worker])) }].slice(-RATE_POLLS);
}

function say(text, className) {
  setText("#health", text);
  find("#health").className = className;
}

function lock() {
  lockedFor = LOCKED_POLLS;
  setText("#key-note", credentials.key ? "That key was refused." : "It stays in this tab's memory.");
  if (!find("#unlock").hidden) return;
  [find("main").hidden, find("#unlock").hidden] = [true, false];
  find("#key").select();
}

find("#unlock").onsubmit = (event) => {
  event.preventDefault();
  credentials.key = find("#key").value.trim();
  lockedFor = 0;
  setText("#key-note", "Checking");
  find("#key").select();
};

const get = async (path) => (await api(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) })).json();

/** Why the router cannot serve, in its own words, or nothing. This needs no key. */
async function hindrance() {
  try {
    await get("ready");
  } catch (error) {
    if (error.status !== 503) throw error;
    return error.message;
  }
}

async function poll() {
  const reason = await hindrance();
  if (lockedFor > 0) {
    lockedFor -= 1;
  } else {
    const key = credentials.key;
    try {
      const [status, models] = await Promise.all([get("status"), get("v1/models")]);
      setText("#model", models.data[0].id);
      render(status, new Set(status.workers.map((worker) => worker.model).filter(Boolean)).size > 1);
      [find("main").hidden, find("main").className, find("#unlock").hidden] = [false, "", true];
    } catch (error) {
      if (error.status !== 401) throw error;
      // A key that was typed meanwhile has not been refused.
      if (key === credentials.key) lock();
    }
  }
  say(reason ? `Not serving: ${reason}` : "Serving", reason ? "" : "good");
}

for (;;) {
  try {
    if (!document.hidden) await poll();
  } catch (error) {
    say(error.status ? `The router answers: ${error.message}` : "The router does not answer", "bad");
    find("main").className = "stale";
    [polls, lockedFor] = [[], 0];
    for (const rate of rates) rate.history.fill(0);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}

// Asks the server how it is doing, every two seconds while the page is in view.

import { draw } from "./chart.js";
import { showDatasets } from "./datasets.js";
import { bytes, count, element, fetchJson, fill, meter, percent, table } from "./show.js";

const EVERY_MILLISECONDS = 2000;
// Frames leave in bursts, so rates are averaged over this many points.
const SMOOTHING = 5;
const WAITING_TOO_LONG = 0.05;

const byId = (id) => document.getElementById(id);
const rank = (who) => `${who.rank} of ${who.world_size}`;

const TRAINERS = [
  ["Host", (t) => t.host, "brief"],
  ["Dataset", (t) => t.dataset],
  ["Rank", rank, "figure"],
  ["Epoch", (t) => count(t.epoch), "figure"],
  ["Rows/s", (t) => count(t.rows_per_second), "figure"],
  ["Host memory", (t) => bytes(t.host_rss_bytes), "figure"],
  ["Device", device, "brief"],
  ["Waiting", waiting, "brief"],
];
const STREAMS = [
  ["Peer", (s) => s.peer],
  ["Dataset", (s) => s.dataset],
  ["Rank", rank, "figure"],
  ["Epoch", (s) => count(s.epoch), "figure"],
  ["Rows sent", (s) => count(s.rows_sent), "figure"],
  ["Bytes sent", (s) => bytes(s.bytes_sent), "figure"],
];

function waiting({ wait_fraction: share }) {
  return meter(share, percent(share), share >= WAITING_TOO_LONG ? "high" : "");
}

function device({ device: name, device_allocated_bytes: used, device_total_bytes: total }) {
  if (used == null) return name;
  const memory = total ? meter(used / total, `${bytes(used)} of ${bytes(total)}`) : bytes(used);
  return element("div", "", element("div", "", name), memory);
}

function smoothed(history, key) {
  return history.map(({ seconds }, index) => {
    const recent = history.slice(Math.max(0, index + 1 - SMOOTHING), index + 1);
    return [seconds, recent.reduce((sum, point) => sum + point[key], 0) / recent.length];
  });
}

function showMemory({ budget, process }, history) {
  const points = (key) => history.filter((p) => p[key] != null).map((p) => [p.seconds, p[key]]);
  byId("memory-now").textContent = bytes(budget.used_bytes);
  byId("memory-more").textContent =
    `of ${bytes(budget.limit_bytes)} · ${bytes(process.rss_bytes)} resident`;
  const series = { second: points("anonymous_bytes"), first: points("budget_bytes") };
  draw(byId("memory-chart"), series, budget.limit_bytes);
}

function showThroughput(history) {
  const sent = smoothed(history, "bytes_per_second");
  const rows = smoothed(history, "rows_per_second");
  byId("rate-now").textContent = `${bytes(sent.at(-1)?.[1] ?? 0)}/s`;
  byId("rate-more").textContent = `${count(rows.at(-1)?.[1] ?? 0)} rows/s`;
  draw(byId("rate-chart"), { first: sent });
}

function showState(state, problem = "") {
  byId("state").textContent = state;
  byId("state").className = `badge ${state}`;
  byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
}

function show({ version, readiness, memory, datasets, history }) {
  byId("version").textContent = version;
  showState(readiness.status);
  showMemory(memory, history);
  showThroughput(history);
  const none = "No trainer has reported lately.";
  fill(byId("trainers"), table(TRAINERS, memory.trainers, none, (t) => t.verdict));
  fill(byId("streams"), table(STREAMS, memory.streams, "No stream is open."));
  showDatasets(byId("datasets"), datasets);
}

async function poll() {
  try {
    return await fetchJson("status/now");
  } catch (error) {
    showState("unreachable", `These figures are old: the server gives no others. ${error.message}`);
    return null;
  }
}

for (;;) {
  const status = document.hidden ? null : await poll();
  if (status) show(status);
  await new Promise((resume) => setTimeout(resume, EVERY_MILLISECONDS));
}

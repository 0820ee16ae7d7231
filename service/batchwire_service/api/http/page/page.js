// The status page: shows each answer of the server as it comes.

import { showBatch } from "./batch.js";
import { draw } from "./chart.js";
import { showDatasets } from "./datasets.js";
import { showFresh, showStale } from "./header.js";
import { watch } from "./server.js";
import { byId, bytes, count, fill, table } from "./show.js";
import { rank, showTrainers } from "./trainers.js";

// Frames leave in bursts, so rates are averaged over this many points.
const SMOOTHING = 5;

const STREAMS = [
  ["Peer", (s) => s.peer, "words"],
  ["Transport", (s) => s.transport],
  ["Dataset", (s) => s.dataset, "words"],
  ["Rank", rank, "figure"],
  ["Epoch", (s) => count(s.epoch), "figure"],
  ["Rows sent", (s) => count(s.rows_sent), "figure"],
  ["Bytes sent", (s) => bytes(s.bytes_sent), "figure"],
];

function smoothed(history, key) {
  return history.map(({ seconds }, index) => {
    const recent = history.slice(Math.max(0, index + 1 - SMOOTHING), index + 1);
    return [seconds, recent.reduce((sum, point) => sum + point[key], 0) / recent.length];
  });
}

function showMemory({ budget, process }, history) {
  const points = (key) => history.filter((p) => p[key] != null).map((p) => [p.seconds, p[key]]);
  byId("memory-now").textContent = bytes(budget.used_bytes + budget.workers_bytes);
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

function show(status) {
  const { instance, memory, history } = status;
  // Rows that are shown are read again when their dataset's `edition` changes.
  const datasets = status.datasets.map((dataset) => (
    { ...dataset, edition: `${instance} ${dataset.fingerprint}` }
  ));
  showFresh(status);
  showMemory(memory, history);
  showThroughput(history);
  showTrainers(memory.trainers);
  fill(byId("streams"), table(STREAMS, memory.streams, { whenEmpty: "No stream is open." }));
  const isOneOfSeveral = datasets.some(({ part }) => part?.shards > 1);
  byId("batch-form").hidden = isOneOfSeveral;
  byId("no-batch").hidden = byId("alone").hidden = !isOneOfSeveral;
  showBatch(datasets);
  showDatasets(byId("datasets"), datasets);
}

watch(show, showStale);

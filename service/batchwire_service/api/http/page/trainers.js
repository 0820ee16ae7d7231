// The table of trainers. The server judges their states, and this only shows them.

import { UNKNOWN, byId, bytes, count, element, fill, meter, percent, table } from "./show.js";

// Each state's colour, with the states that most need a look first.
const COLOURS = {
  failed: "failed",
  silent: "failed",
  starved: "warning",
  idle: "warning",
  slow: "warning",
  running: "ready",
  standby: "faint",
  finished: "faint",
  unknown: "faint",
};
const STATES = Object.keys(COLOURS);

export const rank = (who) => `${who.rank} of ${who.world_size}`;

const COLUMNS = [
  ["State", (t) => badge(t.state, t.state), "brief"],
  ["Rank", rank, "figure"],
  ["Host", (t) => t.host, "words"],
  ["Process", (t) => String(t.process_id ?? UNKNOWN), "figure"],
  ["Dataset", (t) => element("div", "", t.dataset, element("div", "faint", t.selection)), "words"],
  ["Epoch", (t) => count(t.epoch), "figure"],
  ["Batches", (t) => count(t.batches), "figure"],
  ["Rows/s", (t) => count(t.rows_per_second), "figure"],
  ["Waiting", waiting, "brief"],
  ["Host memory", (t) => bytes(t.host_rss_bytes), "figure"],
  ["Device", device, "brief device"],
  ["Last heard", (t) => `${count(t.age_seconds)} s ago`, "figure"],
];

export function showTrainers(trainers) {
  const sorted = trainers.toSorted((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state));
  const options = { whenEmpty: "No trainer has reported lately.", remark: (t) => t.verdict };
  fill(byId("trainers"), table(COLUMNS, sorted, options));
  const badges = tally(trainers).map(([state, number]) => badge(state, `${number} ${state}`));
  fill(byId("trainer-states"), element("span", "badges", ...badges));
}

// Such as "1 silent, 7 idle", for the states that have this colour. Empty if there are none.
export function trainersIn(colour, trainers) {
  const found = tally(trainers).filter(([state]) => COLOURS[state] === colour);
  return found.map(([state, number]) => `${number} ${state}`).join(", ");
}

function tally(trainers) {
  const counts = STATES.map((state) => [state, trainers.filter((t) => t.state === state).length]);
  return counts.filter(([, number]) => number);
}

function badge(state, text) {
  return element("span", `badge ${COLOURS[state]}`, text);
}

function waiting({ wait_fraction: share, state }) {
  return meter(share, percent(share), state === "starved" ? "high" : "");
}

function device({ device: name, device_allocated_bytes: used, device_total_bytes: total }) {
  if (used == null) return name || UNKNOWN;
  const memory = total ? meter(used / total, `${bytes(used)} of ${bytes(total)}`) : bytes(used);
  return element("div", "", element("div", "", name), memory);
}

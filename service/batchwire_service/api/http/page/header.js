// The header and the tab's title: the server's state, and the trainers and datasets in trouble.

import { byId, counted, fill } from "./show.js";
import { trainersIn } from "./trainers.js";

let troubles = [];
let heardAt = null;
let part = "";

export function showFresh({ version, shard, readiness: { status }, datasets, memory }) {
  const failed = datasets.filter((dataset) => dataset.state === "failed").length;
  const erring = datasets.filter((dataset) => dataset.serving_errors).length;
  const [lost, lagging] = ["failed", "warning"].map((kind) => trainersIn(kind, memory.trainers));
  troubles = [
    say("lost", lost && `trainers: ${lost}`),
    say("lagging", lagging && `trainers: ${lagging}`),
    say("failed", failed ? `${counted(failed, "dataset")} failed` : ""),
    say("erring", erring ? `${counted(erring, "dataset")} with serving errors` : ""),
  ].filter(Boolean);
  heardAt = new Date();
  say("version", version);
  part = say("shard", shard ? `shard ${shard}` : "");
  showState(status, status === "ready" && troubles.length ? "warning" : status, "");
  showTitle(["ready", "failed"].includes(status) ? [] : [status]);
}

export function showStale(state, reason) {
  const age = heardAt ? `These figures are stale: they are from ${heardAt.toLocaleString()}. ` : "";
  showState(state, "failed", age + reason);
  showTitle(heardAt ? ["stale", state] : [state]);
}

function showState(state, kind, problem) {
  say("state", state);
  say("problem", problem);
  byId("state").className = `badge ${kind}`;
  document.body.classList.toggle("stale", Boolean(problem));
}

// What matters comes first, since a tab shows only a few letters.
function showTitle(states) {
  document.title = [...states, ...troubles, part, "batchwire"].filter(Boolean).join(" · ");
}

// Unchanged text is left alone, so that a screen reader does not repeat it.
function say(id, text) {
  fill(byId(id), new Text(text));
  byId(id).hidden = !text;
  return text;
}

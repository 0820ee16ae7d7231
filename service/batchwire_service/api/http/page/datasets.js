// One folding panel for each dataset. Its sample is fetched when it is first opened.

import { gridParts } from "./grid.js";
import { Answer } from "./server.js";
import { bytes, count, counted, element, fill, meter, percent } from "./show.js";

const OPEN_AT_FIRST = 3;
const panels = new Map();
let lastFetch = Promise.resolve();

export function showDatasets(parent, datasets) {
  const shown = datasets.map((dataset, index) => {
    if (!panels.has(dataset.name)) panels.set(dataset.name, new Panel(index < OPEN_AT_FIRST));
    const panel = panels.get(dataset.name);
    panel.update(dataset);
    return panel.root;
  });
  const same = shown.length === parent.children.length
    && shown.every((root, index) => root === parent.children[index]);
  if (!same) parent.replaceChildren(...shown);
}

class Panel {
  constructor(open) {
    this.summary = element("summary");
    this.trouble = element("p", "error trouble");
    this.body = element("div", "sample");
    this.root = element("details", "", this.summary, this.trouble, this.body);
    this.root.open = open;
    this.answer = new Answer(this.body, gridParts, "Reopen this panel to try again.");
    this.root.addEventListener("toggle", () => {
      if (this.answer.error) this.sampled = null;
      this.sample();
    });
  }

  update(dataset) {
    const trouble = troubleOf(dataset);
    if (trouble && !this.trouble.textContent) this.root.open = true;
    this.dataset = dataset;
    this.trouble.hidden = !trouble;
    fill(this.trouble, new Text(trouble));
    fill(this.summary, headline(dataset));
    if (dataset.state === "ready") {
      this.sample();
    } else {
      this.sampled = null;
      this.answer.clear(dataset.error ? "" : "Its columns are shown once it is prepared.");
    }
  }

  sample() {
    const { name, state, edition } = this.dataset;
    if (!this.root.open || state !== "ready") return;
    if (this.sampled === edition) {
      this.answer.retryIfDue();
    } else {
      this.sampled = edition;
      const query = new URLSearchParams({ dataset: name });
      this.answer.ask(`status/sample?${query}`, "Reading the first rows…", inTurn);
    }
  }
}

// Each sample claims some of the server's memory, so they are fetched one at a time.
function inTurn(fetchIt) {
  lastFetch = lastFetch.then(fetchIt, fetchIt);
  return lastFetch;
}

function troubleOf({ error, last_serving_error: last, last_serving_error_time: time }) {
  if (error || !last) return error ?? "";
  return `The last serving error, at ${new Date(time * 1000).toLocaleString()}: ${last}`;
}

function partOf({ shard, shards, files, all_files: all }) {
  return `shard ${shard}/${shards} alone: ${count(files)} of ${counted(all, "file")}`;
}

function headline(dataset) {
  const { name, state, serving_errors: errors } = dataset;
  const parts = [element("bdi", "name", name)];
  parts.push(element("span", `badge ${errors && state === "ready" ? "warning" : state}`, state));
  if (errors) parts.push(element("span", "badge failed", counted(errors, "serving error")));
  if (dataset.state === "preparing") parts.push(meter(dataset.progress, percent(dataset.progress)));
  if (dataset.state === "ready") {
    const facts = [`${count(dataset.rows)} rows`, `${bytes(dataset.cache_bytes)} cached`];
    if (dataset.part) facts.unshift(partOf(dataset.part));
    if (dataset.skipped_rows) facts.push(`${count(dataset.skipped_rows)} skipped`);
    parts.push(element("span", "faint", facts.join(" · ")));
    parts.push(element("code", "faint fingerprint", dataset.fingerprint.slice(0, 12)));
  }
  return element("span", "headline", ...parts);
}

// One folding panel for each dataset. Its sample is fetched when it is first opened.

import { bytes, count, element, fetchJson, fill, meter, percent, table } from "./show.js";

const OPEN_AT_FIRST = 3;
const panels = new Map();
// Each sample claims some of the server's memory, so they are fetched one at a time.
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
    this.body = element("div", "sample");
    this.root = element("details", "", this.summary, this.body);
    this.root.open = open;
    this.root.addEventListener("toggle", () => {
      if (this.failed) this.sampled = this.failed = null;
      this.sample();
    });
  }

  update(dataset) {
    if (dataset.state === "failed" && this.dataset?.state !== "failed") this.root.open = true;
    this.dataset = dataset;
    fill(this.summary, headline(dataset));
    if (dataset.state === "ready") {
      this.sample();
    } else {
      this.sampled = null;
      const text = dataset.error ?? "Its columns are shown once it is prepared.";
      fill(this.body, element("p", dataset.error ? "error" : "faint", text));
    }
  }

  async sample() {
    const { name, state, fingerprint } = this.dataset;
    if (!this.root.open || state !== "ready" || this.sampled === fingerprint) return;
    this.sampled = fingerprint;
    fill(this.body, element("p", "faint", "Reading the first rows…"));
    try {
      const ask = () => fetchJson(`status/sample?dataset=${encodeURIComponent(name)}`);
      lastFetch = lastFetch.then(ask, ask);
      this.body.replaceChildren(...sampleParts(await lastFetch));
    } catch (error) {
      this.failed = true;
      fill(this.body, element("p", "error", `${error.message} Reopen this panel to try again.`));
    }
  }
}

function headline(dataset) {
  const parts = [element("bdi", "name", dataset.name)];
  parts.push(element("span", `badge ${dataset.state}`, dataset.state));
  if (dataset.state === "preparing") parts.push(meter(dataset.progress, percent(dataset.progress)));
  if (dataset.state === "ready") {
    const facts = [`${count(dataset.rows)} rows`, `${bytes(dataset.cache_bytes)} cached`];
    if (dataset.skipped_rows) facts.push(`${count(dataset.skipped_rows)} skipped`);
    parts.push(element("span", "faint", facts.join(" · ")));
    parts.push(element("code", "faint fingerprint", dataset.fingerprint.slice(0, 12)));
  }
  return element("span", "headline", ...parts);
}

function sampleParts({ columns, rows, omitted_columns: omitted }) {
  const layout = columns.map(({ name, type }, index) => [
    element("span", "", element("bdi", "name", name), element("code", "", type)),
    (row) => (row ? cell(row[index]) : ""),
  ]);
  const parts = [table(layout, rows.length ? rows : [null])];
  if (omitted) parts.push(element("p", "faint", `And ${count(omitted)} more columns.`));
  return parts;
}

function cell({ text, is_note: isNote, picture }) {
  const words = element("div", isNote ? "value faint" : "value", text);
  if (!picture) return words;
  const image = element("img");
  image.alt = image.title = text;
  image.addEventListener("error", () => image.replaceWith(words));
  image.addEventListener("load", () => image.classList.toggle("tiny", image.naturalHeight < 64));
  image.src = picture;
  return image;
}

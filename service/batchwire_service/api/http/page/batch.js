// The form for the batch at a step. Its arguments live in the URL's fragment, so a link, a reload
// and the back button all show the same batch.

import { gridParts } from "./grid.js";
import { Answer, urlOf } from "./server.js";
import { byId, count, counted, element } from "./show.js";

// The spellings of true that the route accepts.
const TRUE = /^(1|on|t|true|y|yes)$/i;
const UNFOLDED_ORIGINS = 3;

const form = byId("batch-form");
const answer = new Answer(byId("batch"), batchParts);
const linked = () => new URLSearchParams(location.hash.slice(1));
let served = [];
let editions = new Map();

export function showBatch(datasets) {
  served = datasets.map(({ name }) => name);
  offerDatasets(form.elements.dataset.value);
  const name = linked().get("dataset");
  const before = editions;
  editions = new Map(datasets.map((dataset) => [dataset.name, dataset.edition]));
  if (before.size && before.get(name) !== editions.get(name)) ask();
  else answer.retryIfDue();
}

// The link's arguments go to the server as they are, so that it refuses a misspelt one.
function ask() {
  return answer.ask(`status/batch?${linked()}`, "Reading the batch…");
}

// A link may name a dataset that the server lacks. It stays chosen, beside the error about it.
function offerDatasets(chosen) {
  const select = form.elements.dataset;
  const isKept = chosen === linked().get("dataset") && !served.includes(chosen);
  const names = isKept ? [...served, chosen] : served;
  const same = names.length === select.length
    && names.every((name, index) => name === select.options[index].value);
  if (!same) select.replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.includes(chosen) && select.value !== chosen) select.value = chosen;
}

function readForm() {
  const query = new URLSearchParams();
  for (const [name, text] of new FormData(form)) {
    const values = name === "columns" ? text.split(/\r?\n/) : [text];
    for (const value of values) if (value) query.append(name, value);
  }
  return query;
}

function writeForm(query) {
  offerDatasets(query.get("dataset"));
  for (const field of form.querySelectorAll("input, textarea")) {
    const values = query.getAll(field.name);
    const text = field.name === "columns" ? values.join("\n") : values.at(-1) ?? "";
    if (field.type === "checkbox") field.checked = TRUE.test(text);
    else field.value = text;
    if (text && byId("batch-more").contains(field)) byId("batch-more").open = true;
  }
}

async function followLink() {
  const query = linked();
  if (!query.has("dataset")) return answer.clear();
  writeForm(query);
  await ask();
  byId("batch-card").scrollIntoView({ block: "nearest" });
}

function batchParts(batch, route) {
  const { dataset, fingerprint, steps, row_ids: ids, repeated, grid } = batch;
  const query = linked();
  const facts = `${counted(ids.length, "row")} · ${counted(steps, "step")} in an epoch`;
  const heading = element(
    "p",
    "line",
    element("span", "name", `Step ${query.get("step") ?? 0} of `, element("bdi", "", dataset)),
    element("span", "faint", facts),
    element("code", "faint", fingerprint.slice(0, 12)),
    link("Link to this batch", `#${query}`),
    link("JSON", jsonRoute(dataset, query)),
  );
  const notes = unused(query);
  if (repeated) notes.push("This step has fewer rows than ranks, so this rank repeats a row.");
  if (grid.rows.length < ids.length) notes.push(omission(grid.rows.length, ids.length, query));
  const all = element("div", "ids", element("code", "", ids.join(", ")));
  return [
    heading,
    ...notes.map((note) => element("p", "warning", note)),
    ...gridParts(grid, route, ids, (row) => originOf(batch, row)),
    element("details", "", element("summary", "", "All row ids"), all),
  ];
}

// A row's file and its row there. A packed row has one for each document, and folds all but a few.
function originOf({ origins, omitted_origins: omitted }, row) {
  const lines = origins.filter(({ index }) => index === row).map(originLine);
  const more = lines.length + omitted[row] - UNFOLDED_ORIGINS;
  if (more <= 0) return element("div", "", ...lines);
  const folded = lines.splice(UNFOLDED_ORIGINS);
  if (omitted[row]) folded.push(`And ${count(omitted[row])} more, which Loader.origins gives.`);
  const summary = element("summary", "", counted(more, "more document"));
  return element("div", "", ...lines, element("details", "", summary, ...folded));
}

function originLine({ file, row }) {
  if (file === null) return element("div", "value", `Index ${row}`);
  return element("div", "value", element("bdi", "", file), `, row ${row}`);
}

// A note for each argument that was given, but plays no part in choosing the rows.
function unused(query) {
  const isRandom = TRUE.test(query.get("shuffle")) || query.get("weights") || query.get("balance");
  const notes = ["seed", "epoch"]
    .filter((name) => query.get(name) && !isRandom)
    .map((name) => `Without shuffle, the ${name} has no effect on which rows are in the batch.`);
  if (query.get("group_rows") && !query.get("group_by_length")) {
    notes.push("Without group_by_length, group_rows has no effect.");
  }
  return notes;
}

function omission(shown, all, query) {
  const limit = Number(query.get("limit") ?? form.elements.limit.placeholder);
  const remedy = shown < limit ? "Name fewer columns" : "Raise limit";
  return `Showing ${count(shown)} of ${counted(all, "row")}: ${count(all - shown)} omitted. `
    + `${remedy}, under “More arguments”, to see more.`;
}

function jsonRoute(dataset, query) {
  const rest = new URLSearchParams([...query].filter(([name]) => name !== "dataset"));
  return `datasets/${dataset.split("/").map(encodeURIComponent).join("/")}/batch?${rest}`;
}

function link(text, route) {
  const made = element("a", "", text);
  made.href = urlOf(route);
  return made;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const fragment = `#${readForm()}`;
  if (fragment === location.hash) followLink();
  else location.hash = fragment;
});
addEventListener("hashchange", followLink);
followLink();

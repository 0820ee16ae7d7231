// Rows of data as a table, with thumbnails.

import { fetchJson } from "./server.js";
import { counted, element, table } from "./show.js";

const TOO_LONG = "This value is too long for the page. Read it with Loader.batch_at.";

// `route` gave the grid, and also gives its long cells. `ids`, if given, become the first column,
// and what `origin` makes of a row's index the last.
export function gridParts(grid, route, ids, origin) {
  const { columns, rows, omitted_columns: moreColumns, omitted_pictures: morePictures } = grid;
  const layout = columns.map(({ name, type }, column) => [
    element("span", "", element("bdi", "name", name), element("code", "", type)),
    (row) => (row === null ? "" : cell(rows[row][column], `${route}&row=${row}&column=${column}`)),
  ]);
  if (ids) layout.unshift(["Row id", (row) => (row === null ? "" : String(ids[row])), "faint"]);
  if (origin) layout.push(["Origin", (row) => (row === null ? "" : origin(row)), "origin faint"]);
  // Without rows, an empty one keeps the headings.
  const whole = table(layout, rows.length ? [...rows.keys()] : [null], { most: Infinity });
  const notes = [
    moreColumns && `And ${counted(moreColumns, "more column")}.`,
    morePictures && `There was no room for ${counted(morePictures, "more thumbnail")}.`,
  ];
  const below = notes.filter(Boolean).map((note) => element("p", "faint", note));
  return [element("div", "grid", whole), ...below];
}

function cell({ text, is_note: isNote, is_long: isLong, picture }, route) {
  const words = element("div", isNote ? "value faint" : "value", text);
  if (!picture) return isLong ? expandable(words, route) : words;
  const image = element("img");
  image.alt = image.title = text;
  image.addEventListener("error", () => image.replaceWith(words));
  image.addEventListener("load", () => image.classList.toggle("tiny", image.naturalHeight < 64));
  image.src = picture;
  return image;
}

// A long value's description, with a button that fetches the value itself.
function expandable(words, route) {
  const whole = element("div", "whole");
  const button = element("button", "expand");
  const fold = (isFolded) => {
    [whole.hidden, words.hidden] = [isFolded, !isFolded];
    button.setAttribute("aria-expanded", !isFolded);
  };
  button.addEventListener("click", async () => {
    fold(!whole.hidden);
    if (whole.hidden) return;
    whole.textContent = "Reading…";
    whole.textContent = await fetchJson(route).then(
      ({ text, is_long: isLong }) => (isLong ? TOO_LONG : text),
      (failure) => failure.message,
    );
  });
  fold(true);
  return element("div", "", words, whole, button);
}

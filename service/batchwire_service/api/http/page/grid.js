// Rows of data as a table, with thumbnails.

import { counted, element, table } from "./show.js";

// `ids`, if given, become the first column.
export function gridParts(grid, ids) {
  const { columns, rows, omitted_columns: moreColumns, omitted_pictures: morePictures } = grid;
  const layout = columns.map(({ name, type }, column) => [
    element("span", "", element("bdi", "name", name), element("code", "", type)),
    (row) => (row === null ? "" : cell(rows[row][column])),
  ]);
  if (ids) layout.unshift(["Row id", (row) => (row === null ? "" : String(ids[row])), "faint"]);
  // Without rows, an empty one keeps the headings.
  const whole = table(layout, rows.length ? [...rows.keys()] : [null], { most: Infinity });
  const notes = [
    moreColumns && `And ${counted(moreColumns, "more column")}.`,
    morePictures && `There was no room for ${counted(morePictures, "more thumbnail")}.`,
  ];
  const below = notes.filter(Boolean).map((note) => element("p", "faint", note));
  return [element("div", "grid", whole), ...below];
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

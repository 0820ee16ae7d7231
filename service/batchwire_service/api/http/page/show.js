// Figures as text, and elements from text. A string only ever becomes a text node.

const MOST_TABLE_ROWS = 200;
export const UNKNOWN = "–";

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function bytes(size) {
  if (size == null) return UNKNOWN;
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  const value = size / 1024 ** power;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${units[power]}`;
}

export function count(number) {
  return number == null ? UNKNOWN : Math.round(number).toLocaleString("en");
}

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(share) {
  return share == null ? UNKNOWN : `${Math.round(share * 100)}%`;
}

export function meter(share, label, className = "") {
  if (share == null) return label;
  const bar = element("progress", className);
  bar.value = share;
  return element("span", "meter", bar, label);
}

// `columns` are [heading, function from an item to its cell, class].
// `remark` gives a line of text to go under an item's row.
export function table(columns, items, { whenEmpty, remark = () => "", most = MOST_TABLE_ROWS }) {
  if (!items.length) return element("p", "faint", whenEmpty);
  const head = element("tr", "", ...columns.map(([title, , kind]) => element("th", kind, title)));
  const rows = items.slice(0, most).map((item) => {
    const cells = columns.map(([title, cell, kind]) => {
      const made = element("td", kind, cell(item));
      // A narrow window has no row of headings, and shows one in each cell.
      if (typeof title === "string") made.dataset.heading = title;
      return made;
    });
    const below = element("td", "remark faint", remark(item));
    below.colSpan = columns.length;
    const group = element("tbody", "", element("tr", "", ...cells));
    if (below.textContent) group.append(element("tr", "", below));
    return group;
  });
  const whole = element("table", "", element("thead", "", head), ...rows);
  if (items.length > rows.length) {
    whole.createCaption().textContent = `The first ${rows.length} of ${count(items.length)}.`;
  }
  return whole;
}

// An unchanged element stays, and with it the reader's selection.
export function fill(parent, child) {
  if (!parent.firstChild?.isEqualNode(child)) parent.replaceChildren(child);
}
